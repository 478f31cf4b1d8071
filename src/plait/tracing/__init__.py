"""Python and PyTorch in, graph out."""
