"""From a form to expressions on single elements, with long axes left as loops."""
