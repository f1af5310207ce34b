"""Watch a running PyTorch program without changing it: its calls, its graph and its lines."""
