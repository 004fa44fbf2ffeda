"""Every family of ops beside PyTorch, on shapes drawn from a seed."""
