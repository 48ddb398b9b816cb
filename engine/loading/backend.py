"""Loads weights that fit the one decoder onto a back end."""

import torch

from engine.backends.cpu.runner import NativeRunner, choose_instruction_set
from engine.backends.runner import Runner
from engine.backends.torch.runner import TorchRunner
from engine.loading.checkpoint import Network
from engine.loading.placement import check_fits, place
from engine.models.weights import Weights
from engine.options import EngineOptions


def load_decoder(weights: Weights, options: EngineOptions) -> Network:
    shape, placement = weights.architecture, place(options, has_kernels=True)
    check_fits(shape.matrix_parameters, placement)
    device, precision, threads = placement
    runner: Runner
    if precision == "int8":
        kernels = choose_instruction_set(options.instruction_set)
        runner = NativeRunner(weights, kernels, threads, options.max_batch)
        runs_on = f"native, {kernels}, {threads} thread{'s' * (threads > 1)}"
    else:
        runner = TorchRunner(weights, device, getattr(torch, precision), options.max_batch)
        runs_on, kernels = f"torch, {device.type}", f"{torch.__version__} {device.type}"
    return Network(
        runner=runner,
        parameters=weights.parameters,
        vocab_size=shape.vocab_size,
        window=shape.context,
        precision=precision,
        runs_on=runs_on,
        identity=f"{weights.fingerprint} {precision} {kernels}",
    )
