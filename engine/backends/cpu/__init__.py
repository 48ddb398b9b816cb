"""The native CPU back end: int8 kernels in C++, driven by a recorded program."""
