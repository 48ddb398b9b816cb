"""Gives a user's class the fastest path that is proved to compute the same.

That is a built-in family, or else the class's own traced graph, or else the class itself with no cache.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn

from engine.audio import Codes
from engine.backends.fallback.module import MODULE_CALLS, FramedRunner, ModuleRunner, logits_in
from engine.backends.torch.runner import TorchRunner
from engine.errors import LoadError
from engine.loading.checkpoint import BuiltInNetwork, UserNetwork
from engine.loading.report import capture_notices, note
from engine.loading.runners.native import PagedNetwork
from engine.loading.runners.paged import BuiltRunner, build_family_runner, build_paged_runner
from engine.loading.runners.plan import Plan
from engine.loading.user.module import build_module, settings_on, user_code_errors
from engine.loading.user.proof import Proof
from engine.loading.user.tracing.lowering import trace
from engine.loading.user.tracing.reads import BRANCHES_ON_VALUES
from engine.loading.user.tracing.screening import check_has_no_recurrence, watch
from engine.loading.user.tracing.values import SHORT, Untraceable
from engine.models.network import BuiltInFamily, Network, TracedClass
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


def build_user_runner(
    network: UserNetwork, plan: Plan, options: EngineOptions, adapt: Callable[[nn.Module], None]
) -> BuiltRunner:
    """`plan` is for the paths with a KV cache."""
    module_plan = plan.for_module()
    module_plan.set_up_torch()
    module_plan.check_fits()
    module, declared_window = build_module(network, options.model_class or "")
    adapt(module)
    window = declared_window or options.context
    if not window:
        raise LoadError("The checkpoint does not say how long a context the model takes. Set --context.")
    user_class = UserClass(module, window)
    try:
        return cached_runner(user_class, network, plan, options)
    except Untraceable as reason:
        if options.precision in NATIVE_PRECISIONS:
            raise LoadError(
                f"{user_class.name} cannot run at {options.precision}: {reason}. Leave out --precision."
            ) from None
        note(
            f"This is the slower path: {user_class.name} reads the whole context again for every token, "
            f"because {reason}."
        )
    return uncached_runner(user_class, module_plan, options)


def cached_runner(
    user_class: UserClass, network: UserNetwork, plan: Plan, options: EngineOptions
) -> BuiltRunner:
    codes = Codes.of(options)
    if codes and codes.codebooks:
        raise Untraceable("it takes frames of audio codes")
    # The proof holds the class and the runner at once.
    if 2 * user_class.parameters * torch.float32.itemsize > plan.free_bytes():
        raise Untraceable("there is too little free memory to prove a faster one")
    context = min(options.context or user_class.window, user_class.window)
    module = Logits(user_class.module.to(plan.device))

    @torch.no_grad()
    def predict(tokens: list[int]) -> Tensor:
        logits: Tensor = module(torch.tensor([tokens], device=plan.device))
        return logits[-1].clone().float()

    with user_code_errors(f"Calling {user_class.name} with token ids"):
        vocab_size = len(predict([0, 0]))
    try:
        check_has_no_recurrence(module, context, plan.device)
        seen = watch(module, min(SHORT, context), plan.device)
        proof = Proof(predict, vocab_size, context, seen.rounds)
        # A family is known by its logits alone. They must be exact, and cover every position and any token.
        is_conclusive = proof.longest == context and not seen.rounds and not seen.tests_ids
        if is_conclusive and (built := as_family(user_class, network, proof, plan, options)):
            return built
        return as_traced(user_class, module, context, proof, plan, options)
    except (Untraceable, MemoryError):
        raise
    except (Exception, SystemExit) as error:
        # Whatever goes wrong on the way to a faster path, the class itself still works.
        raise Untraceable(cause_of(error)) from None


def as_family(
    user_class: UserClass, network: UserNetwork, proof: Proof, plan: Plan, options: EngineOptions
) -> BuiltRunner | None:
    settings = settings_on(user_class.module)
    with suppress(LoadError):
        if not network.as_built_in:
            return None
        weights = network.as_built_in(settings)
        if weights.architecture.window < proof.longest or weights.architecture.vocab_size != proof.vocab_size:
            return None
        runner = exact_runner(BuiltInFamily(weights), plan)
        if "state" in runner.cache_costs.block_bytes or proof.mismatch(runner):
            return None
        del runner
        family = BuiltInNetwork(weights)
        with capture_notices() as notices:
            built = build_family_runner(family, plan.sized_for(family), options)
        note(f"{user_class.name} computes the same as a built-in family, and runs as that. {proved(proof)}")
        note(*notices)
        return replace(built, window=user_class.window)
    return None


def as_traced(
    user_class: UserClass, module: Logits, context: int, proof: Proof, plan: Plan, options: EngineOptions
) -> BuiltRunner:
    with MODULE_CALLS:
        traced = TracedClass(trace(module, context, plan.device))
    if mismatch := proof.mismatch(exact_runner(traced, plan)):
        raise Untraceable(f"with a KV cache {mismatch}")

    paged = PagedNetwork(traced, proof.vocab_size, context)
    findings = [f"{user_class.name} is traced, and runs with a KV cache. {proved(proof)}"]
    with capture_notices() as notices:
        built = build_paged_runner(paged, plan, options)
    if built.precision != "float32" and not proof.is_close(built.runner):
        finding = f"At {built.precision} it strays far from the class"
        if options.precision == "auto":
            with capture_notices() as notices:
                built = build_paged_runner(paged, plan.in_float32(), options)
            finding += ", so it runs in float32"
        findings.append(f"{finding}.")
    note(*findings, *notices)
    return replace(built, parameters=user_class.parameters, window=user_class.window)


def exact_runner(network: Network, plan: Plan) -> TorchRunner:
    return TorchRunner(network, plan.device, torch.float32, max_batch=1)


def uncached_runner(user_class: UserClass, plan: Plan, options: EngineOptions) -> BuiltRunner:
    device, precision = plan.device, plan.precision
    plan.set_up_torch()
    module = user_class.module.to(device)
    if precision != "float32":
        module.to(plan.dtype)
    codes = Codes.of(options)
    with user_code_errors(f"Calling {user_class.name} with token ids"):
        if codes and codes.codebooks:
            runner: ModuleRunner = FramedRunner(module, device, plan.max_batch, codes)
        else:
            runner = ModuleRunner(module, device, plan.max_batch)
    return BuiltRunner(
        runner=runner,
        parameters=user_class.parameters,
        vocab_size=runner.vocab_size,
        window=user_class.window,
        precision=precision,
        runs_on=f"{user_class.name}, {device.type}",
    )


def proved(proof: Proof) -> str:
    return f"The logits were compared at lengths from 1 to {proof.longest}."


def cause_of(error: BaseException) -> str:
    if "DataDependent" in type(error).__name__:
        return BRANCHES_ON_VALUES
    first_line = next(iter(str(error).strip().splitlines()), "").rstrip(".")
    return f"tracing it failed with {type(error).__name__}: {first_line[:200]}"
