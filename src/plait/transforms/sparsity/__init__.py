"""Finding where a Jacobian is zero, and reading the rest from a few sums of its rows."""
