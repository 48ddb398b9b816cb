"""Copies between the host and a device that do not wait for the work queued on it.

A plain `.to("cuda")` or `.tolist()` waits for all of that, and the card then idles while the host catches up.
"""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload(
    values: Tensor | NDArray[Any] | Sequence[Any], device: torch.device, dtype: torch.dtype | None = None
) -> Tensor:
    """On the CPU, the result may share the memory of `values`."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type != "cuda":
        return tensor.to(device)
    # Torch does not reuse pinned memory until the copy from it has run.
    return tensor.pin_memory().to(device, non_blocking=True)


class Download:
    """Queues copies of some tensors to the host. Reading them does not wait for work that is queued later."""

    def __init__(self, *tensors: Tensor) -> None:
        self._tensors = tensors
        self._copied: torch.cuda.Event | None = None
        if tensors[0].is_cuda:
            self._tensors = tuple(tensor.to("cpu", non_blocking=True) for tensor in tensors)
            self._copied = torch.cuda.Event()
            self._copied.record()

    def wait(self) -> list[list[Any]]:
        if self._copied is not None:
            self._copied.synchronize()
        return [tensor.tolist() for tensor in self._tensors]
