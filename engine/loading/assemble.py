"""Builds an engine from its options."""

from pathlib import Path

import torch

from engine.backends.native_runner import NativeRunner, choose_instruction_set
from engine.backends.torch_runner import TorchRunner
from engine.errors import LoadError
from engine.loading.folder import open_folder
from engine.loading.hub import locate
from engine.loading.machine import free_memory, usable_cores
from engine.loading.placement import CACHE_SHARE, choose_device, choose_precision, size_cache
from engine.loop import Engine
from engine.model import Model
from engine.options import EngineOptions


def load_engine(options: EngineOptions) -> Engine:
    """Load the model, or raise a `LoadError`. The engine runs inside a `with` block."""
    device = choose_device(options)
    precision = choose_precision(options, device)
    instruction_set = choose_instruction_set(options.instruction_set)
    threads = options.threads or usable_cores()
    # On the native path torch only touches single rows, and its pool must not spin beside ours.
    torch.set_num_threads(1 if precision == "int8" else threads)

    checkpoint = open_folder(locate(options.model))
    weights, shape = checkpoint.weights, checkpoint.weights.architecture
    if checkpoint.tokenizer.size > shape.vocab_size:
        raise LoadError(
            f"The tokenizer has {checkpoint.tokenizer.size} tokens, but the model only {shape.vocab_size}. "
            "Use the tokenizer that the model was trained with."
        )
    runner: NativeRunner | TorchRunner
    if precision == "int8":
        runner = NativeRunner(weights, instruction_set, threads, options.max_batch)
        runs_on = f"native, {instruction_set}, {threads} thread{'s' * (threads > 1)}"
    else:
        runner = TorchRunner(weights, device, getattr(torch, precision), options.max_batch)
        runs_on = f"torch, {device.type}"

    spare_bytes = int(free_memory(device) * CACHE_SHARE[device.type])
    blocks, context = size_cache(options, shape.context, runner.block_bytes, spare_bytes)
    runner.reserve(blocks)
    notices = []
    if context < (options.context or shape.context):
        notices.append(
            f"The context is lowered from {shape.context} to {context} tokens; --cache-mb raises it."
        )
    model = Model(
        name=model_name(options.model),
        parameters=weights.parameters,
        context=context,
        tokenizer=checkpoint.tokenizer,
        end_tokens=checkpoint.end_tokens,
        sampling=checkpoint.sampling,
        chat_template=checkpoint.chat_template,
        named_tokens=checkpoint.named_tokens,
        precision=precision,
        runs_on=runs_on,
        notices=tuple(notices),
    )
    return Engine(model, runner, blocks, options)


def model_name(given: str) -> str:
    path = Path(given).expanduser()
    return (path.name if path.name not in ("", "..") else path.resolve().name) if path.exists() else given
