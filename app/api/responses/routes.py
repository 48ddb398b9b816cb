"""`/v1/responses`: from the wire to an engine request."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

from litestar import Request as HttpRequest
from litestar import delete, get, post
from litestar.di import NamedDependency
from litestar.params import FromPath
from litestar.types import ASGIApp

from app.api.openai.structs import new_id
from app.api.responses.item_structs import InputItem
from app.api.responses.items import items_of, messages_of
from app.api.responses.structs import (
    AllowedFunctions,
    ConversationId,
    DeletedResponse,
    NamedFunction,
    ReasoningOptions,
    Response,
    ResponseRequest,
    TextFormat,
    TextOptions,
)
from app.api.responses.writer import ResponseWriter
from app.chat.processor import Question, Work
from app.chat.tools.schemas import Schema
from app.chat.tools.toolbox import Tool, Toolbox, toolbox
from app.errors import ApiError, refuse_unsupported, required, unsupported
from app.history.store import Past, Store
from app.http.body import decode
from app.http.exchange import Exchange
from app.http.reply import reply
from app.serving.service import Service
from engine import PromptTooLong


@post("/v1/responses")
async def create_response(
    request: HttpRequest[Any, Any, Any], service: NamedDependency[Service], store: NamedDependency[Store]
) -> ASGIApp:
    try:
        body, response, work, save = await service.prepare(prepare, await request.body(), service, store)
        generation = service.start(work.request, Exchange.of(request.scope), work.dropped_tokens)
    except PromptTooLong as error:
        raise ApiError.too_long(error, "input") from None
    writer = ResponseWriter(response, work.readers[0], service.model.tokenizer, generation.tally, save)
    return reply(generation, writer, streamed=bool(body.stream))


@get("/v1/responses/{response_id:str}", sync_to_thread=True, media_type="application/json")
def retrieve_response(
    response_id: FromPath[str], store: NamedDependency[Store], request: HttpRequest[Any, Any, Any]
) -> bytes:
    refuse_unsupported({"stream": request.query_params.get("stream") == "true"})
    return store.response(response_id)


@delete("/v1/responses/{response_id:str}", status_code=200, sync_to_thread=True)
def delete_response(response_id: FromPath[str], store: NamedDependency[Store]) -> DeletedResponse:
    store.delete_response(response_id)
    return DeletedResponse(response_id)


def prepare(
    raw: bytes, service: Service, store: Store
) -> tuple[ResponseRequest, Response, Work, Callable[[], None] | None]:
    """All the work that grows with the size of the request or waits for the disk, kept off the event loop."""
    body = decode(raw, ResponseRequest)
    name = service.served_name(body.model)
    if body.background:
        raise unsupported("background", "Background mode is not supported. Leave it out, or set 'stream'.")
    verbosity = body.text and body.text.verbosity not in (None, "medium")
    refuse_unsupported(
        {
            "prompt": body.prompt,
            "context_management": body.context_management,
            "moderation": body.moderation,
            "n": (body.n or 1) > 1,
            "text.verbosity": verbosity,
        }
    )
    body.max_tokens = body.max_output_tokens or body.max_tokens
    given = [InputItem(role="user", content=body.input)] if isinstance(body.input, str) else body.input or []
    past, inputs = past_of(body, store), items_of(given, "input", store.item)
    instructions = [{"role": "system", "content": body.instructions}] if body.instructions else []
    if not (messages := instructions + messages_of(past.items + inputs)):
        raise required("input")

    wants_logprobs = body.top_logprobs or "message.output_text.logprobs" in (body.include or ())
    question = Question(
        messages=messages,
        sampling=service.sampling(body, service.prompter.format.stops),
        toolbox=toolbox_of(body),
        schema=schema_of(body.text.format if body.text else None),
        schema_param="text.format",
        effort=body.reasoning.effort if body.reasoning else None,
        variables=body.chat_template_kwargs or {},
        top_logprobs=(body.top_logprobs or 0) if wants_logprobs else None,
        cache_salt=body.cache_salt or "",
        truncates=body.truncation == "auto" if body.truncation else service.truncates,
    )
    work, response = service.dialogue.work_for(question), response_to(body, question, name, past)
    if not response.store and not past.conversation_id:
        return body, response, work, None
    store.prepare()
    return body, response, work, partial(store.add_response, response, inputs, past)


def past_of(body: ResponseRequest, store: Store) -> Past:
    conversation = (
        body.conversation.id if isinstance(body.conversation, ConversationId) else body.conversation
    )
    if conversation and body.previous_response_id:
        raise ApiError("Give 'conversation' or 'previous_response_id', not both.", param="conversation")
    if conversation:
        return store.after_conversation(conversation)
    return store.after_response(body.previous_response_id) if body.previous_response_id else Past([])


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
            return toolbox(tools, "required", [name], parallel=False)
        case AllowedFunctions(mode, allowed):
            return toolbox(tools, mode, [each.name for each in allowed], parallel)
        case choice:
            return toolbox(tools, choice or "auto", None, parallel)


def schema_of(wanted: TextFormat | None) -> Schema | None:
    if not wanted or wanted.type == "text":
        return None
    return (wanted.schema if wanted.type == "json_schema" else None) or {"type": "object"}


def response_to(body: ResponseRequest, question: Question, model: str, past: Past) -> Response:
    return Response(
        id=new_id("resp"),
        created_at=int(time.time()),
        model=model,
        instructions=body.instructions,
        previous_response_id=past.previous_id,
        conversation=ConversationId(past.conversation_id) if past.conversation_id else None,
        store=body.store is not False,
        metadata=body.metadata or {},
        max_output_tokens=question.sampling.max_tokens,
        temperature=question.sampling.temperature,
        top_p=question.sampling.top_p,
        tools=body.tools or [],
        tool_choice=body.tool_choice or "auto",
        parallel_tool_calls=body.parallel_tool_calls is not False,
        text=body.text if body.text and body.text.format else TextOptions(TextFormat("text")),
        reasoning=body.reasoning or ReasoningOptions(),
        truncation="auto" if question.truncates else "disabled",
    )
