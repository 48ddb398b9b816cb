"""Loads a network's weights onto a back end."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from engine.backends.cpu.runner import NativeRunner, choose_instruction_set
from engine.backends.fallback.transformers import TransformersRunner
from engine.backends.runner import Runner
from engine.backends.torch.runner import TorchRunner
from engine.loading.checkpoint import DecoderNetwork, TransformersNetwork
from engine.loading.placement import Placement, check_fits, place
from engine.loading.transformers_model import load_pretrained
from engine.models.traced.graph import Graph
from engine.models.weights import Weights
from engine.options import EngineOptions

# For a transformers model that declares no window, as recurrent ones do not.
DEFAULT_WINDOW = 4096
# Merges an adapter into a module that has just been loaded.
Adapt = Callable[[torch.nn.Module], None]


@dataclass(frozen=True, kw_only=True)
class Backend:
    """A network that is loaded and ready to run."""

    runner: Runner
    parameters: int
    vocab_size: int
    window: int
    precision: str
    runs_on: str
    # Names everything but the tokens that a KV block's bits depend on. It is set only for the disk cache.
    identity: str | None = None
    notices: tuple[str, ...] = ()


class PagedRunner(NamedTuple):
    runner: Runner
    kernels: str  # what its bits depend on, beside the weights and the precision
    runs_on: str


def paged_runner(network: Weights | Graph, placement: Placement, options: EngineOptions) -> PagedRunner:
    device, precision, threads = placement
    if precision == "int8":
        kernels = choose_instruction_set(options.instruction_set)
        runs_on = f"native, {kernels}, {threads} {'thread' if threads == 1 else 'threads'}"
        return PagedRunner(NativeRunner(network, kernels, threads, options.max_batch), kernels, runs_on)
    runner = TorchRunner(network, device, getattr(torch, precision), options.max_batch)
    return PagedRunner(runner, f"{torch.__version__} {device.type}", f"torch, {device.type}")


def decoder_backend(network: DecoderNetwork, options: EngineOptions) -> Backend:
    weights = network.weights
    shape = weights.architecture
    placement = place(options, network.model_type, has_int8_kernels=True)
    precision = placement.precision
    check_fits(shape.matrix_parameters, placement)
    fingerprint = weights.start_fingerprint() if options.cache_dir else None

    runner, kernels, runs_on = paged_runner(weights, placement, options)

    notices = list(network.notices)
    if network.low_bit_format:
        notices.append(
            f"The file's {network.low_bit_format} are widened to {precision}. "
            "A Q8_0 file would be as fast and as large in memory, and more accurate."
        )
    return Backend(
        runner=runner,
        parameters=weights.parameters,
        vocab_size=shape.vocab_size,
        window=shape.window,
        precision=precision,
        runs_on=runs_on,
        identity=f"{fingerprint.hexdigest()} {precision} {kernels}" if fingerprint else None,
        notices=tuple(notices),
    )


def transformers_backend(network: TransformersNetwork, options: EngineOptions, adapt: Adapt) -> Backend:
    placement = place(options, network.model_type, has_int8_kernels=False)
    model = load_pretrained(network, placement)
    adapt(model)
    config = model.config.get_text_config()
    window = getattr(config, "max_position_embeddings", None) or 0
    if window <= 0:
        window = options.context or DEFAULT_WINDOW
    notice = (
        f"This is the slower path: {network.model_type} runs through transformers, one sequence at a time."
    )
    return Backend(
        runner=TransformersRunner(model, options.max_batch),
        parameters=model.num_parameters(),
        vocab_size=config.vocab_size,
        window=window,
        precision=placement.precision,
        runs_on=f"transformers, {placement.device.type}",
        notices=(f"{notice} {network.reason}".rstrip(),),
    )
