"""Picks the back end for a network, and loads the weights onto it."""

from dataclasses import dataclass

import torch

from engine.audio import Codes
from engine.backends.cpu.runner import NativeRunner, choose_instruction_set
from engine.backends.fallback.framed import FramedRunner
from engine.backends.fallback.module import ModuleRunner
from engine.backends.fallback.transformers import TransformersRunner
from engine.backends.runner import Runner
from engine.backends.torch.runner import TorchRunner
from engine.errors import LoadError
from engine.loading.checkpoint import DecoderNetwork, Network, TransformersNetwork, UserNetwork
from engine.loading.placement import check_fits, place
from engine.loading.transformers_model import load_pretrained
from engine.loading.user.module import build_module, user_code_errors
from engine.options import EngineOptions

# For a transformers model that declares no window, as recurrent ones do not.
DEFAULT_WINDOW = 4096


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


def load_backend(network: Network, options: EngineOptions) -> Backend:
    try:
        match network:
            case DecoderNetwork():
                return decoder_backend(network, options)
            case UserNetwork():
                return user_backend(network, options)
            case TransformersNetwork():
                return transformers_backend(network, options)
    except (MemoryError, torch.OutOfMemoryError):
        raise LoadError(
            "Memory ran out while the model was loading. Free some, or serve a smaller model."
        ) from None


def decoder_backend(network: DecoderNetwork, options: EngineOptions) -> Backend:
    weights = network.weights
    shape = weights.architecture
    placement = place(options, network.model_type, has_int8_kernels=True)
    device, precision, threads = placement
    check_fits(shape.matrix_parameters, placement)
    fingerprint = weights.start_fingerprint() if options.cache_dir else None

    runner: Runner
    if precision == "int8":
        kernels = choose_instruction_set(options.instruction_set)
        runner = NativeRunner(weights, kernels, threads, options.max_batch)
        runs_on = f"native, {kernels}, {threads} {'thread' if threads == 1 else 'threads'}"
    else:
        kernels = f"{torch.__version__} {device.type}"
        runner = TorchRunner(weights, device, getattr(torch, precision), options.max_batch)
        runs_on = f"torch, {device.type}"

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


def user_backend(network: UserNetwork, options: EngineOptions) -> Backend:
    placement = place(options, model_type="", has_int8_kernels=False)
    module, declared_window = build_module(network, options.model_class or "", placement)
    window = declared_window or options.context
    if not window:
        raise LoadError("The checkpoint does not say how long a context the model takes. Set --context.")

    class_name = type(module).__name__
    codes = Codes.of(options)
    with user_code_errors(f"Calling {class_name} with token ids"):
        if codes and codes.codebooks:
            runner: ModuleRunner = FramedRunner(module, placement.device, options.max_batch, codes)
        else:
            runner = ModuleRunner(module, placement.device, options.max_batch)
    return Backend(
        runner=runner,
        parameters=sum(parameter.numel() for parameter in module.parameters()),
        vocab_size=runner.vocab_size,
        window=window,
        precision=placement.precision,
        runs_on=f"{class_name}, {placement.device.type}",
        notices=("This is the slower path: the class reads the whole context again for every token.",),
    )


def transformers_backend(network: TransformersNetwork, options: EngineOptions) -> Backend:
    placement = place(options, network.model_type, has_int8_kernels=False)
    model = load_pretrained(network, placement)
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
