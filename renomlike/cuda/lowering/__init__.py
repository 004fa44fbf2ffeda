"""From pending expressions to generated CUDA kernels."""
