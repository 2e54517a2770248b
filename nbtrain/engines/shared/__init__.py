"""What the PyTorch engines have in common. Only `options` may be imported by the kernel."""
