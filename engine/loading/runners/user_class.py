"""Gives a user's class the fastest path that is proved to compute the same.

That is a built-in family, or else the class's own traced graph, or else the class itself with no cache.
"""

from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from msgspec import structs
from torch import Tensor, nn

from engine.audio import Codes
from engine.backends.fallback.framed import FramedRunner
from engine.backends.fallback.module import MODULE_CALLS, ModuleRunner, logits_in
from engine.backends.torch.runner import TorchRunner
from engine.errors import LoadError
from engine.loading.checkpoint import BuiltInNetwork, UserNetwork
from engine.loading.runners.machine import free_memory
from engine.loading.runners.native import Source
from engine.loading.runners.paged import Adapt, Backend, built_in_backend, paged_backend
from engine.loading.runners.plan import Placement, check_fits, place
from engine.loading.user.module import build_module, settings_on, user_code_errors
from engine.loading.user.proof import Proof
from engine.loading.user.tracing.lowering import trace
from engine.loading.user.tracing.reads import BRANCHES_ON_VALUES
from engine.loading.user.tracing.screening import check_has_no_recurrence, watch
from engine.loading.user.tracing.values import SHORT, Untraceable
from engine.models.network import BuiltInFamily, Network, TracedClass
from engine.models.weights import count_values
from engine.options import NATIVE_PRECISIONS, EngineOptions


class Logits(nn.Module):
    """A user's class, with its result cut down to the logits."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, ids: Tensor) -> Tensor:
        return logits_in(self.module(ids), ids.shape[1])


@dataclass(frozen=True)
class UserClass:
    module: nn.Module
    window: int

    @property
    def name(self) -> str:
        return type(self.module).__name__

    @property
    def parameters(self) -> int:
        return sum(parameter.numel() for parameter in self.module.parameters())


def user_backend(network: UserNetwork, options: EngineOptions, adapt: Adapt) -> Backend:
    uncached = (
        structs.replace(options, precision="auto") if options.precision in NATIVE_PRECISIONS else options
    )
    placement = place(uncached, model_type="", has_int8_kernels=False)
    check_fits(placement.bytes_for(count_values(network.tensors)), placement)
    module, declared_window = build_module(network, options.model_class or "")
    adapt(module)
    window = declared_window or options.context
    if not window:
        raise LoadError("The checkpoint does not say how long a context the model takes. Set --context.")
    user_class = UserClass(module, window)
    try:
        return cached_backend(user_class, network, options)
    except Untraceable as reason:
        if options.precision in NATIVE_PRECISIONS:
            raise LoadError(
                f"{user_class.name} cannot run at {options.precision}: {reason}. Leave out --precision."
            ) from None
        notice = (
            f"This is the slower path: {user_class.name} reads the whole context again for every token, "
            f"because {reason}."
        )
    return uncached_backend(user_class, options, notice)


def cached_backend(user_class: UserClass, network: UserNetwork, options: EngineOptions) -> Backend:
    codes = Codes.of(options)
    if codes and codes.codebooks:
        raise Untraceable("it takes frames of audio codes")
    exact = place(structs.replace(options, precision="float32"), model_type="", has_int8_kernels=False)
    # The proof holds the class and the runner at once.
    if 2 * user_class.parameters * torch.float32.itemsize > free_memory(exact.device):
        raise Untraceable("there is too little free memory to prove a faster one")
    context = min(options.context or user_class.window, user_class.window)
    module = Logits(user_class.module.to(exact.device))

    @torch.no_grad()
    def predict(tokens: list[int]) -> Tensor:
        logits: Tensor = module(torch.tensor([tokens], device=exact.device))
        return logits[-1].clone().float()

    with user_code_errors(f"Calling {user_class.name} with token ids"):
        vocab_size = len(predict([0, 0]))
    try:
        check_has_no_recurrence(module, context, exact.device)
        seen = watch(module, min(SHORT, context), exact.device)
        proof = Proof(predict, vocab_size, context, seen.rounds)
        # A family is known by its logits alone. They must be exact, and cover every position and any token.
        is_conclusive = proof.longest == context and not seen.rounds and not seen.tests_ids
        if is_conclusive and (backend := as_family(user_class, network, proof, exact, options)):
            return backend
        return as_traced(user_class, module, context, proof, exact, options)
    except (Untraceable, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        # Whatever goes wrong on the way to a faster path, the class itself still works.
        raise Untraceable(cause_of(error)) from None


def as_family(
    user_class: UserClass, network: UserNetwork, proof: Proof, exact: Placement, options: EngineOptions
) -> Backend | None:
    settings = settings_on(user_class.module)
    with suppress(LoadError):
        if not network.as_built_in:
            return None
        weights = network.as_built_in(settings)
        if weights.architecture.window < proof.longest or weights.architecture.vocab_size != proof.vocab_size:
            return None
        runner = exact_runner(BuiltInFamily(weights), exact)
        if "state" in runner.cache_costs.block_bytes or proof.mismatch(runner):
            return None
        del runner
        backend = built_in_backend(BuiltInNetwork(weights), options)
        notice = (
            f"{user_class.name} computes the same as a built-in family, and runs as that. {proved(proof)}"
        )
        return replace(backend, window=user_class.window, notices=(notice, *backend.notices))
    return None


def as_traced(
    user_class: UserClass,
    module: Logits,
    context: int,
    proof: Proof,
    exact: Placement,
    options: EngineOptions,
) -> Backend:
    with MODULE_CALLS:
        traced = TracedClass(trace(module, context, exact.device))
    if mismatch := proof.mismatch(exact_runner(traced, exact)):
        raise Untraceable(f"with a KV cache {mismatch}")

    def loaded(options: EngineOptions) -> Backend:
        placement = place(options, model_type="", has_int8_kernels=True)
        return paged_backend(Source(traced, proof.vocab_size, context), placement, options)

    notices = [f"{user_class.name} is traced, and runs with a KV cache. {proved(proof)}"]
    backend = loaded(options)
    if backend.precision != "float32" and not proof.is_close(backend.runner):
        finding = f"At {backend.precision} it strays far from the class"
        if options.precision == "auto":
            backend = loaded(structs.replace(options, precision="float32"))
            finding += ", so it runs in float32"
        notices.append(f"{finding}.")
    notices += backend.notices
    return replace(
        backend, parameters=user_class.parameters, window=user_class.window, notices=tuple(notices)
    )


def exact_runner(network: Network, exact: Placement) -> TorchRunner:
    return TorchRunner(network, exact.device, torch.float32, max_batch=1)


def uncached_backend(user_class: UserClass, options: EngineOptions, notice: str) -> Backend:
    device, precision, _ = place(options, model_type="", has_int8_kernels=False)
    module = user_class.module.to(device)
    if precision != "float32":
        module.to(getattr(torch, precision))
    codes = Codes.of(options)
    with user_code_errors(f"Calling {user_class.name} with token ids"):
        if codes and codes.codebooks:
            runner: ModuleRunner = FramedRunner(module, device, options.max_batch, codes)
        else:
            runner = ModuleRunner(module, device, options.max_batch)
    return Backend(
        runner=runner,
        parameters=user_class.parameters,
        vocab_size=runner.vocab_size,
        window=user_class.window,
        precision=precision,
        runs_on=f"{user_class.name}, {device.type}",
        notices=(notice,),
    )


def proved(proof: Proof) -> str:
    return f"The logits were compared at lengths from 1 to {proof.longest}."


def cause_of(error: BaseException) -> str:
    if "DataDependent" in type(error).__name__:
        return BRANCHES_ON_VALUES
    first_line = next(iter(str(error).strip().splitlines()), "").rstrip(".")
    return f"tracing it failed with {type(error).__name__}: {first_line[:200]}"
