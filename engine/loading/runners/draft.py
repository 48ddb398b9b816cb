"""Settles the options of a draft model, and checks that it suits the model that it drafts for."""

from engine.backends.runner import Runner
from engine.errors import LoadError
from engine.model import Model
from engine.options import NATIVE_PRECISIONS, EngineOptions

# With more replies than this at once, drafting costs more than it saves.
MAX_DRAFTED_REPLIES = 8
# The draft model's KV cache is this share of --cache-mb, and comes on top of it.
CACHE_SHARE = 0.25


def draft_options(options: EngineOptions) -> EngineOptions | None:
    """Only the settings that concern the machine carry over."""
    if not options.draft_model:
        return None
    if not options.draft_tokens:
        raise LoadError("--draft-tokens 0 switches drafting off. Leave out that, or --draft-model.")
    on_gpu = options.gpu_kernels == "triton"
    return EngineOptions(
        model=options.draft_model,
        device=options.device if on_gpu else "cpu",
        gpu_kernels=options.gpu_kernels,
        precision=options.precision if on_gpu or options.precision in NATIVE_PRECISIONS else "auto",
        instruction_set=options.instruction_set,
        threads=options.threads,
        max_batch=min(options.max_batch or MAX_DRAFTED_REPLIES, MAX_DRAFTED_REPLIES),
        cache_mb=options.cache_mb and max(int(options.cache_mb * CACHE_SHARE), 16),
        weights_cache=options.weights_cache,
        weights_cache_mb=options.weights_cache_mb,
    )


def check_can_verify(model: Model, runner: Runner) -> None:
    if runner.row_cost >= 1:
        raise LoadError(
            f"--draft-model needs the CPU's native kernels, or Triton's for a model with no recurrent layers "
            f"and no adapters beside it. {model.name} runs on {model.runs_on}. Leave it out."
        )


def check_can_draft(draft: Model, draft_runner: Runner, model: Model) -> None:
    if draft.task != "generate":
        raise LoadError(f"The draft model {draft.name} does not generate text.")
    if draft_runner.serial:
        raise LoadError(f"The draft model {draft.name} has no KV cache here, so it would only slow replies.")
    own, theirs = draft.tokenizer, model.tokenizer
    # A base model and its chat version may give their control tokens other names.
    special = own.special | theirs.special
    for token in range(min(own.size, theirs.size)):
        if token not in special and own.token_bytes(token) != theirs.token_bytes(token):
            raise LoadError(
                f"The draft model {draft.name} has another tokenizer than {model.name}: they differ at token "
                f"{token}. Name a smaller model of the same family."
            )
