"""Translates a request for a message into the terms of `app.chat`."""

from msgspec.structs import replace

from app.api.messages.content import present
from app.api.messages.structs import MessagesRequest
from app.api.messages.tools import toolbox_of
from app.api.messages.turns import messages_of
from app.api.openai.sampling import GenerationRequest, sampling_for
from app.chat.processor import ChatInput
from app.chat.reasoning import Effort
from app.chat.tools.schemas import Schema
from app.errors import ApiError, refuse_unsupported
from app.serving.served_model import ServedModel
from engine import Sampling


def chat_input(body: MessagesRequest, served: ServedModel) -> ChatInput:
    refuse_unsupported({"container": body.container, "compaction": body.compaction, "thread": body.thread})
    messages = messages_of(body)
    effort = effort_of(body)
    # With no effort named, a template whose default is not to think must still be told to.
    switch = {"enable_thinking": True} if effort is None else {}
    return ChatInput(
        messages=messages,
        sampling=sampling_of(body, served),
        toolbox=toolbox_of(body),
        schema=schema_of(body),
        effort=effort,
        reasoning_budget=budget_of(body),
        template_variables=switch | (body.chat_template_kwargs or {}),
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


def effort_of(body: MessagesRequest) -> Effort | None:
    """Thinking is off unless it is asked for, because clients then take the first block to be text."""
    # A system message may change the effort in mid-conversation.
    configs = [body.output_config, *(turn.output_config for turn in body.messages)]
    efforts = [config.effort for config in configs if config and config.effort]
    effort = efforts[-1] if efforts else None
    if body.thinking is None:
        return effort or "none"
    return "none" if body.thinking.type == "disabled" or budget_of(body) == 0 else effort


def budget_of(body: MessagesRequest) -> int | None:
    if body.thinking and body.thinking.type == "enabled":
        return present(body.thinking.budget_tokens, "thinking.budget_tokens")
    return None


def schema_of(body: MessagesRequest) -> Schema | None:
    wanted = body.output_config.format if body.output_config else None
    if wanted and body.output_format:
        message = "'output_format' and 'output_config.format' are the same setting. Send one."
        raise ApiError(message, param="output_format")
    wanted = wanted or body.output_format
    return wanted.schema if wanted else None
