"""Decides whether the Triton kernels run a model, and builds their runner."""

from importlib.util import find_spec

import torch
from msgspec.structs import replace

from engine.backends.runner import Runner
from engine.errors import LoadError
from engine.loading.runners.native import Source
from engine.loading.runners.plan import Placement, choose_device
from engine.options import USUAL_BATCH, EngineOptions

# Ampere's. Triton does not support older cards.
MIN_CAPABILITY = (8, 0)
GIB = 1 << 30
# The batch for a card with at least so much memory. A larger one would run out of KV cache.
BATCH_BY_MEMORY = {32 * GIB: 256, 14 * GIB: 128, 0: 64}


def uses_triton(options: EngineOptions) -> bool:
    """Raises if the kernels are asked for and cannot run."""
    if options.gpu_kernels != "triton":
        return False
    if not find_spec("triton"):
        raise LoadError(
            "--gpu-kernels triton needs Triton, which comes with PyTorch's CUDA build for Linux. "
            "Install that, or leave the setting out."
        )
    from triton import knobs

    device = choose_device(options)
    # Triton's interpreter runs the kernels on the CPU, which is how they are tested without a card.
    if knobs.runtime.interpret and options.precision in ("float32", "float16"):
        return True
    if device.type != "cuda":
        raise LoadError(
            f"--gpu-kernels triton needs a CUDA card, and this would run on {device}. Leave it out."
        )
    if torch.cuda.get_device_capability(device) < MIN_CAPABILITY:
        name = torch.cuda.get_device_name(device)
        raise LoadError(
            f"--gpu-kernels triton needs an Ampere card or a later one, not {name}. Leave it out."
        )
    return True


def with_batch_size(options: EngineOptions) -> EngineOptions:
    """Settles a `max_batch` of 0."""
    if options.max_batch:
        return options
    device = choose_device(options)
    if not uses_triton(options) or device.type != "cuda":
        return replace(options, max_batch=USUAL_BATCH)
    memory = torch.cuda.get_device_properties(device).total_memory
    return replace(
        options, max_batch=next(size for least, size in BATCH_BY_MEMORY.items() if memory >= least)
    )


def triton_runner(source: Source, placement: Placement, max_batch: int) -> Runner:
    from engine.backends.cuda.runner import CudaRunner  # it imports Triton

    return CudaRunner(
        source.network,
        placement.device,
        getattr(torch, placement.precision),
        max_batch=max_batch,
        vocab_size=source.vocab_size,
        window=source.window,
    )
