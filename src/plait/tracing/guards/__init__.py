"""Guards on the Python state that a traced function reads. `snapshot.py` is the entry point."""
