"""Translates a request for a message into the terms of `app.chat`."""

from msgspec.structs import replace

from app.api.messages.content import present
from app.api.messages.structs import MessagesRequest
from app.api.messages.tools import toolbox_of
from app.api.messages.turns import messages_of
from app.api.openai.constraints import constraint_of
from app.api.openai.content import DroppedImages
from app.api.openai.reasoning import reasoning_of
from app.api.openai.request import GenerationRequest, sampling_for
from app.chat.processor import ChatInput
from app.chat.reasoning import ReasoningChoice
from app.chat.tools.schemas import Schema
from app.errors import ApiError, refuse_unsupported
from app.serving.models.served_model import ServedModel
from engine import Sampling


def chat_input(body: MessagesRequest, served: ServedModel, dropped: DroppedImages) -> ChatInput:
    refuse_unsupported(
        {
            "container": body.container,
            "compaction": body.compaction,
            "thread": body.thread,
            "resumption": body.resumption not in (None, {"type": "disabled"}),
            "output_config.task_budget": body.output_config and body.output_config.task_budget,
        }
    )
    messages = messages_of(body, dropped)
    constraint = constraint_of(body, schema_of(body), "output_config.format")
    return ChatInput(
        messages=messages,
        sampling=sampling_of(body, served),
        toolbox=toolbox_of(body),
        schema=constraint.schema,
        grammar=constraint.grammar,
        reasoning=thinking_of(body),
        template_variables=body.chat_template_kwargs or {},
        continues=messages[-1]["role"] == "assistant",
        cache_salt=body.cache_salt or "",
        truncates=served.truncates,
    )


def sampling_of(body: MessagesRequest, served: ServedModel) -> Sampling:
    asked = GenerationRequest(
        max_tokens=body.max_tokens,
        temperature=body.temperature,
        top_p=body.top_p,
        top_k=body.top_k,
        seed=body.seed,
        stop=body.stop_sequences,
    )
    sampling = sampling_for(asked, served)
    # In this API, 0 asks only for the prompt to be cached.
    return replace(sampling, max_tokens=0) if body.max_tokens == 0 else sampling


def thinking_of(body: MessagesRequest) -> ReasoningChoice:
    """Thinking is off unless it is asked for, because clients then take the first block to be text."""
    if body.thinking and body.thinking.type == "enabled":
        present(body.thinking.budget_tokens, "thinking.budget_tokens")
    choice = reasoning_of(body)
    # A system message may change the effort in mid-conversation.
    configs = [body.output_config, *(turn.output_config for turn in body.messages)]
    if efforts := [config.effort for config in configs if config and config.effort]:
        choice = replace(choice, effort=efforts[-1])
    return replace(choice, enabled=bool(choice.budget)) if choice.switch is None else choice


def schema_of(body: MessagesRequest) -> Schema | None:
    wanted = body.output_config.format if body.output_config else None
    if wanted and body.output_format:
        message = "'output_format' and 'output_config.format' are the same setting. Send one."
        raise ApiError(message, param="output_format")
    wanted = wanted or body.output_format
    return wanted.schema if wanted else None
