"""The public functions: argument checks, pytrees and docstrings. Import them from `plait`."""
