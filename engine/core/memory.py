"""Returns unused memory to the system."""

import ctypes
import gc
import sys


def release_memory() -> None:
    """A closed engine's weights may sit in reference cycles, and then in the allocators' own pools."""
    gc.collect()
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):  # only glibc has it
        trim(0)
    if torch := sys.modules.get("torch"):
        torch.cuda.empty_cache()
        if torch.backends.mps.is_available():
            torch.mps.empty_cache()
