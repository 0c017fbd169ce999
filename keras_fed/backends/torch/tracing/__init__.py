"""Records what a model does on PyTorch as a graph of ops."""
