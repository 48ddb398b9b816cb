"""Loads a network's weights onto a back end."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from engine.backends.fallback.encoder import EncoderRunner
from engine.backends.fallback.transformers import TransformersRunner
from engine.backends.runner import Runner
from engine.backends.torch.runner import TorchRunner
from engine.loading.checkpoint import BuiltInNetwork, StoredNetwork, TransformersNetwork, UserNetwork
from engine.loading.runners.assumptions import check_assumptions
from engine.loading.runners.native import NativeLoader, Source, stays_low_bit
from engine.loading.runners.plan import Placement, check_fits, choose_precision, place
from engine.loading.runners.transformers_model import load_pretrained
from engine.loading.runners.triton_backend import triton_runner, uses_triton
from engine.models.fingerprint import Fingerprint
from engine.models.network import BuiltInFamily
from engine.models.weights import count_values
from engine.options import EngineOptions

# For a transformers model that declares no window, as recurrent ones do not.
DEFAULT_WINDOW = 4096
# The least that a weight takes in a low-bit format.
LOW_BIT_BYTES = 4.5 / 8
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


def weight_bytes(network: StoredNetwork, device: torch.device, options: EngineOptions) -> int:
    """About what the weights will take once they are loaded."""
    precision = choose_precision(
        options, device, "" if isinstance(network, UserNetwork) else network.model_type
    )
    item_bytes: int = getattr(torch, precision).itemsize
    if not isinstance(network, BuiltInNetwork):
        # It may turn out that the native kernels cannot run it.
        return count_values(network.tensors) * (torch.float32.itemsize if precision == "int8" else item_bytes)
    is_small = precision == "int8" and stays_low_bit(network.low_bit_format, options)
    return int(network.weights.architecture.matrix_parameters * (LOW_BIT_BYTES if is_small else item_bytes))


def paged_backend(source: Source, placement: Placement, options: EngineOptions) -> Backend:
    """Loads a built-in family or a traced class onto the native back end, Triton's or torch's."""
    network, (device, precision, threads) = source.network, placement
    runner: Runner
    notices: tuple[str, ...] = ()
    if precision == "int8":
        loader = NativeLoader(source, threads, options)
        native = loader.load()
        runner, precision, notices = native.runner, native.precision, native.notices
        runs_on = f"native, {loader.kernels}, {threads} {'thread' if threads == 1 else 'threads'}"
        identity = loader.identity(native) if options.cache_dir else None
    else:
        if options.cache_dir:
            network.start_fingerprint()
        if uses_triton(options):
            library, runner = "triton", triton_runner(source, placement, options.max_batch)
            kernels = f"triton {torch.__version__} {device.type}"
        else:
            library, runner = (
                "torch",
                TorchRunner(network, device, getattr(torch, precision), options.max_batch),
            )
            kernels = f"{torch.__version__} {device.type}"
        runs_on = f"{library}, {device.type}"
        identity = f"{network.hexdigest()} {precision} {kernels}" if options.cache_dir else None
    if source.low_bit_format and precision != source.low_bit_format.lower():
        notices += (
            f"The file's {source.low_bit_format} weights are widened to {precision}, so they save no memory.",
        )
    return Backend(
        runner=runner,
        parameters=0,  # the caller counts them
        vocab_size=source.vocab_size,
        window=source.window,
        precision=precision,
        runs_on=runs_on,
        identity=identity,
        notices=notices,
    )


def built_in_backend(network: BuiltInNetwork, options: EngineOptions) -> Backend:
    shape, low_bit_format = network.weights.architecture, network.low_bit_format
    placement = place(options, network.model_type, has_int8_kernels=True)
    check_fits(weight_bytes(network, placement.device, options), placement)
    notices = network.notices + check_assumptions(network, placement, options)
    source = Source(
        BuiltInFamily(network.weights),
        shape.vocab_size,
        shape.window,
        network.origin,
        low_bit_format,
        network.trial,
        Fingerprint(shape, network.weights.layout).hexdigest(),
    )
    backend = paged_backend(source, placement, options)
    return replace(backend, parameters=network.weights.parameters, notices=notices + backend.notices)


def transformers_backend(network: TransformersNetwork, options: EngineOptions, adapt: Adapt) -> Backend:
    placement = place(options, network.model_type, has_int8_kernels=False)
    model = load_pretrained(network, placement)
    adapt(model)
    config = model.config.get_text_config()
    window = getattr(config, "max_position_embeddings", None) or 0
    if window <= 0:
        window = options.context or DEFAULT_WINDOW
    runner: Runner
    if network.task == "generate":
        runner = TransformersRunner(model, options.max_batch)
    else:
        runner = EncoderRunner(model, is_classifier=network.task == "rerank")
        # In RoBERTa's heirs, positions begin after the padding token's id.
        positions = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
        if (padding := getattr(positions, "padding_idx", None)) is not None:
            window -= padding + 1
    notice = (
        f"This is the slower path: {network.model_type} runs through transformers, one sequence at a time."
    )
    return Backend(
        runner=runner,
        parameters=model.num_parameters(),
        vocab_size=config.vocab_size,
        window=window,
        precision=placement.precision,
        runs_on=f"transformers, {placement.device.type}",
        notices=(f"{notice} {network.reason}".rstrip(),),
    )
