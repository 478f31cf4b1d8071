"""From a graph to kernels and the stretches of ATen between them."""
