"""Running a graph on tensors, also as a node of PyTorch's autograd."""
