"""Translates a request for a response, with the history that it follows, into the terms of `app.chat`."""

import time
from dataclasses import dataclass

from msgspec.structs import replace

from app.api.openai.answer_format import answer_schema
from app.api.openai.sampling import sampling_for
from app.api.responses.history import ResponseHistory
from app.api.responses.item_structs import Item
from app.api.responses.items import decode_items, messages_of
from app.api.responses.structs import (
    AllowedFunctions,
    ConversationId,
    NamedFunction,
    ReasoningOptions,
    Response,
    ResponseRequest,
    TextFormat,
    TextOptions,
)
from app.chat.processor import ChatInput, PreparedChat
from app.chat.tools.schemas import Schema
from app.chat.tools.toolbox import Tool, Toolbox, choose_tools
from app.errors import refuse_unsupported, required, unsupported
from app.history.store import Past
from app.ids import new_id
from app.serving.registry import Lease
from app.serving.served_model import ServedModel


@dataclass(frozen=True)
class PreparedResponse:
    chat: PreparedChat
    response: Response  # still without its output


def prepare(body: ResponseRequest, history: ResponseHistory, lease: Lease) -> PreparedResponse:
    chat = chat_input(body, decode_items(history.past.items) + history.inputs, lease.served)
    return PreparedResponse(
        lease.served.chat.prepare(chat), new_response(body, chat, lease.name, history.past)
    )


def check_supported(body: ResponseRequest) -> None:
    if body.background:
        raise unsupported("background", "Background mode is not supported. Leave it out, or set 'stream'.")
    refuse_unsupported(
        {
            "prompt": body.prompt,
            "context_management": body.context_management,
            "moderation": body.moderation,
            "n": (body.n or 1) > 1,
            "text.verbosity": body.text and body.text.verbosity not in (None, "medium"),
        }
    )


def chat_input(body: ResponseRequest, items: list[Item], served: ServedModel) -> ChatInput:
    messages = messages_of(items)
    if body.instructions:
        messages.insert(0, {"role": "system", "content": body.instructions})
    if not messages:
        raise required("input")
    wants_logprobs = body.top_logprobs or "message.output_text.logprobs" in (body.include or ())
    return ChatInput(
        messages=messages,
        sampling=sampling_for(replace(body, max_tokens=body.max_output_tokens or body.max_tokens), served),
        toolbox=toolbox_of(body),
        schema=schema_of(body.text.format if body.text else None),
        effort=body.reasoning.effort if body.reasoning else None,
        template_variables=body.chat_template_kwargs or {},
        top_logprobs=(body.top_logprobs or 0) if wants_logprobs else None,
        cache_salt=body.cache_salt or "",
        truncates=body.truncation == "auto" if body.truncation else served.truncates,
    )


def toolbox_of(body: ResponseRequest) -> Toolbox:
    tools = []
    for index, tool in enumerate(body.tools or ()):
        if tool.type != "function":
            message = f"Hosted tools such as {tool.type[:40]!r} are not supported. Send function tools only."
            raise unsupported(f"tools[{index}].type", message)
        if not tool.name:
            raise required(f"tools[{index}].name")
        tools.append(Tool(tool.name, tool.description, tool.parameters, bool(tool.strict)))
    parallel = body.parallel_tool_calls is not False
    match body.tool_choice:
        case NamedFunction(name):
            return choose_tools(tools, "required", [name], parallel=False)
        case AllowedFunctions(mode, allowed):
            return choose_tools(tools, mode, [each.name for each in allowed], parallel)
        case choice:
            return choose_tools(tools, choice or "auto", None, parallel)


def schema_of(wanted: TextFormat | None) -> Schema | None:
    if not wanted or wanted.type == "text":
        return None
    return answer_schema(wanted.schema, wanted.json_schema, "text.format")


def new_response(body: ResponseRequest, chat: ChatInput, model_name: str, past: Past) -> Response:
    return Response(
        id=new_id("resp"),
        created_at=int(time.time()),
        model=model_name,
        instructions=body.instructions,
        previous_response_id=past.previous_id,
        conversation=ConversationId(past.joined_conversation) if past.joined_conversation else None,
        store=body.store is not False,
        metadata=body.metadata or {},
        max_output_tokens=chat.sampling.max_tokens,
        temperature=chat.sampling.temperature,
        top_p=chat.sampling.top_p,
        tools=body.tools or [],
        tool_choice=body.tool_choice or "auto",
        parallel_tool_calls=body.parallel_tool_calls is not False,
        text=body.text if body.text and body.text.format else TextOptions(TextFormat("text")),
        reasoning=body.reasoning or ReasoningOptions(),
        truncation="auto" if chat.truncates else "disabled",
    )
