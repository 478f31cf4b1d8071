"""Code that plait cannot trace as ATen operators: Functions, extensions and process groups."""
