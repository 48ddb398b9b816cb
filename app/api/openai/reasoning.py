"""The switch, the effort and the budget of reasoning, in each server's spelling."""

from typing import Annotated, Any, Literal, get_args

from msgspec import Meta, Struct

from app.api.openai.constraints import GuidedRequest
from app.chat.reasoning import Effort, ReasoningChoice
from app.errors import ApiError, refuse_unsupported

Budget = Annotated[int, Meta(ge=-1)]  # in tokens; -1 is no limit
BUDGET_FIELDS = (
    "thinking_token_budget", "thinking_budget", "thinking_budget_tokens", "reasoning_budget",
    "reasoning_budget_tokens", "max_thinking_tokens",
)  # fmt: skip


class ReasoningOptions(Struct):
    # OpenAI's
    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] | None = None
    # OpenRouter's
    enabled: bool | None = None
    max_tokens: Budget | None = None
    exclude: bool | None = None

    # Known so that they can be refused, since ignoring them would change the reply.
    mode: str | None = None
    experimental: Any = None


class ThinkingConfig(Struct):
    """Anthropic's, which other providers have copied."""

    type: Literal["enabled", "adaptive", "auto", "between_tools", "disabled"]
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None
    display: str | None = None

    @property
    def is_on(self) -> bool:
        # With `between_tools`, the model only remarks on its progress between calls.
        return self.type not in ("disabled", "between_tools")


class ReasoningRequest(GuidedRequest, kw_only=True):
    """It extends `GuidedRequest` because a struct can take its fields from only one base."""

    reasoning_effort: Effort | None = None
    reasoning: bool | ReasoningOptions | None = None
    thinking: bool | ThinkingConfig | None = None
    think: bool | Effort | None = None  # Ollama's
    enable_thinking: bool | None = None
    include_reasoning: bool | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    custom_params: dict[str, Any] | None = None  # SGLang's, which may hold a budget
    thinking_token_budget: Budget | None = None
    thinking_budget: Budget | None = None
    thinking_budget_tokens: Budget | None = None
    reasoning_budget: Budget | None = None
    reasoning_budget_tokens: Budget | None = None
    max_thinking_tokens: Budget | None = None

    # Known so that it can be refused, since ignoring it would change the reply.
    reasoning_budget_message: str | None = None


def reasoning_of(body: ReasoningRequest) -> ReasoningChoice:
    """Clients send several spellings to suit any server. If they differ, the least reasoning wins."""
    options = reasoning_options(body)
    refuse_unsupported(
        {
            "reasoning.mode": options.mode not in (None, "standard"),
            "reasoning.experimental": options.experimental,
            "reasoning_budget_message": body.reasoning_budget_message,
        }
    )
    switches = [
        body.enable_thinking,
        body.think,
        body.reasoning,
        body.thinking.is_on if isinstance(body.thinking, ThinkingConfig) else body.thinking,
        options.enabled,
        True if options.max_tokens else None,
    ]
    efforts = [
        body.reasoning_effort,
        body.think,
        options.effort,
        (body.chat_template_kwargs or {}).get("reasoning_effort"),
    ]
    budgets = budgets_in(body).values()
    return ReasoningChoice(
        enabled=min((each for each in switches if isinstance(each, bool)), default=None),
        effort=next((each for each in get_args(Effort) if each in efforts), None),
        budget=min(budgets, key=lambda tokens: (tokens < 0, tokens), default=None),
        is_hidden=body.include_reasoning is False or bool(options.exclude),
        keeps_earlier_turns=options.context != "current_turn",
    )


def reasoning_options(body: ReasoningRequest) -> ReasoningOptions:
    return body.reasoning if isinstance(body.reasoning, ReasoningOptions) else ReasoningOptions()


def budgets_in(body: ReasoningRequest) -> dict[str, int]:
    """Each budget that the request gives, by the name of its field."""
    given = {name: getattr(body, name) for name in BUDGET_FIELDS}
    given["reasoning.max_tokens"] = reasoning_options(body).max_tokens
    if isinstance(body.thinking, ThinkingConfig):
        given["thinking.budget_tokens"] = body.thinking.budget_tokens
    for holder in ("chat_template_kwargs", "custom_params"):
        given |= {f"{holder}.{name}": (getattr(body, holder) or {}).get(name) for name in BUDGET_FIELDS}

    budgets = {field: tokens for field, tokens in given.items() if tokens is not None}
    for field, tokens in budgets.items():
        if type(tokens) is not int or tokens < -1:
            message = f"'{field}' is not valid: it must be a number of tokens, or -1 for no limit."
            raise ApiError(message, param=field, code="invalid_value")
    return budgets
