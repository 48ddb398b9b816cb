"""The CUDA back end: Triton kernels, and decode steps replayed as CUDA graphs."""
