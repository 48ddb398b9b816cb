"""Settles where a model runs, and in what precision."""

from typing import NamedTuple

import torch

from engine.errors import LoadError, OutOfMemory
from engine.loading.runners.machine import free_memory, usable_cores
from engine.options import NATIVE_PRECISIONS, EngineOptions

MIB = 1 << 20


class Placement(NamedTuple):
    device: torch.device
    precision: str  # "int8" stands for the native back end, which settles its own precision
    threads: int

    def bytes_for(self, parameters: int) -> int:
        item_bytes: int = getattr(torch, self.precision).itemsize
        return parameters * item_bytes


def place(options: EngineOptions, model_type: str, has_int8_kernels: bool) -> Placement:
    """Choose the device, the precision and the threads, and set torch up to suit."""
    if options.precision in NATIVE_PRECISIONS and not has_int8_kernels:
        raise LoadError(f"{options.precision} runs the built-in architectures only. Leave out --precision.")
    device = choose_device(options)
    threads = options.threads or usable_cores()
    precision = choose_precision(options, device, model_type)
    if precision == "int8" and not has_int8_kernels:
        precision = "float32"
    # On the native path torch only edits logits, and its thread pool must not spin beside ours.
    torch.set_num_threads(1 if precision == "int8" else threads)
    # cuDNN's attention builds a plan for each new shape, and a batch's shape changes all the time.
    torch.backends.cuda.enable_cudnn_sdp(False)
    return Placement(device, precision, threads)


def check_fits(needed: int, placement: Placement) -> None:
    """Call this before reading weights. A process that runs out of memory is killed with no message."""
    device, precision, _ = placement
    free = free_memory(device)
    if needed > free:
        smaller = "" if precision == "int8" else ", or a built-in architecture with --precision int8"
        raise OutOfMemory(
            f"The model is too big for memory: it needs {needed // MIB:,} MiB at {precision}, and "
            f"{free // MIB:,} MiB are free. Serve a smaller model{smaller}."
        )


def choose_device(options: EngineOptions) -> torch.device:
    if options.device == "cpu":
        return torch.device("cpu")
    available = {"cuda": torch.cuda.is_available(), "mps": torch.backends.mps.is_available(), "cpu": True}
    if options.device == "auto":
        if options.precision in NATIVE_PRECISIONS or options.instruction_set != "auto":
            return torch.device("cpu")
        return torch.device(next(name for name in available if available[name]))
    if not available[options.device]:
        raise LoadError(f"This build of torch finds no {options.device} device. Set --device cpu.")
    return torch.device(options.device)


def choose_precision(options: EngineOptions, device: torch.device, model_type: str) -> str:
    if options.precision in NATIVE_PRECISIONS:
        if device.type != "cpu":
            raise LoadError(
                f"{options.precision} runs on the CPU only. Set --device cpu, or another --precision."
            )
        return "int8"
    if options.precision != "auto":
        return options.precision
    if device.type == "cpu":
        return "int8"
    if device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False):
        return "bfloat16"
    # Gemma's activations exceed float16's range, in all of its variants. nanochat's squared ones may.
    return "float32" if "gemma" in model_type or model_type == "nanochat" else "float16"
