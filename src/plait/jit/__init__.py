"""The trace cache of `compile`: reusing a trace for later calls while its guards hold."""
