"""`POST /v1/chat/completions`: from the wire to an engine request."""

from typing import Any

from litestar import Request as HttpRequest
from litestar import post
from litestar.di import NamedDependency
from litestar.types import ASGIApp

from app.api.chat_completions.messages import plain_messages, text_of
from app.api.chat_completions.structs import ChatRequest
from app.api.chat_completions.tool_structs import NamedTool, ResponseFormat, SomeTools
from app.api.chat_completions.writer import ChatWriter
from app.chat.processor import Question, Work
from app.chat.tools.schemas import Schema
from app.chat.tools.toolbox import Tool, Toolbox, toolbox
from app.errors import ApiError, refuse_unsupported, required, unsupported
from app.http.body import decode
from app.http.exchange import Exchange
from app.http.reply import reply
from app.serving.service import Service


@post("/v1/chat/completions")
async def create_chat_completion(
    request: HttpRequest[Any, Any, Any], service: NamedDependency[Service]
) -> ASGIApp:
    chat, work = await service.prepare(prepare, await request.body(), service)
    generation = service.start(work.request, Exchange.of(request.scope), work.dropped_tokens)
    writer = ChatWriter(chat, work, service.served_name(chat.model), service.model, generation.tally)
    return reply(generation, writer, streamed=bool(chat.stream))


def prepare(body: bytes, service: Service) -> tuple[ChatRequest, Work]:
    """All the work that grows with the size of the request, kept off the event loop."""
    chat = decode(body, ChatRequest)
    service.served_name(chat.model)
    check_supported(chat)
    if chat.top_logprobs and not chat.logprobs:
        raise ApiError("'top_logprobs' needs 'logprobs' to be true.", param="top_logprobs")
    if chat.max_completion_tokens and chat.max_completion_tokens > 0:
        chat.max_tokens = chat.max_completion_tokens
    question = Question(
        sampling=service.sampling(chat, service.prompter.format.stops),
        messages=plain_messages(chat.messages),
        toolbox=toolbox_of(chat),
        schema=schema_of(chat.response_format),
        effort=chat.reasoning_effort,
        variables=chat.chat_template_kwargs or {},
        continues=bool(chat.continue_final_message),
        choices=chat.n or 1,
        top_logprobs=(chat.top_logprobs or 0) if chat.logprobs else None,
        cache_salt=chat.cache_salt or "",
        truncates=service.truncates,
        prediction=text_of(chat.prediction.content, "prediction.content") if chat.prediction else "",
    )
    return chat, service.dialogue.work_for(question)


def toolbox_of(chat: ChatRequest) -> Toolbox:
    tools = []
    for index, tool in enumerate(chat.tools or ()):
        if not (function := tool.function):
            raise required(f"tools[{index}].function")
        tools.append(Tool(function.name, function.description, function.parameters, bool(function.strict)))
    parallel = chat.parallel_tool_calls is not False
    match chat.tool_choice:
        case NamedTool(named):
            return toolbox(tools, "required", [named.name], parallel=False)
        case SomeTools(allowed):
            return toolbox(tools, allowed.mode, [each.function.name for each in allowed.tools], parallel)
        case mode:
            return toolbox(tools, mode or "auto", None, parallel)


def schema_of(wanted: ResponseFormat | None) -> Schema | None:
    if not wanted or wanted.type == "text":
        return None
    if wanted.type == "json_object":
        return {"type": "object"}
    if not wanted.json_schema:
        raise required("response_format.json_schema")
    return wanted.json_schema.schema or {"type": "object"}


def check_supported(chat: ChatRequest) -> None:
    if chat.functions:
        raise unsupported("functions", "'functions' has been replaced. Send them as 'tools'.")
    asked = {
        "modalities": set(chat.modalities or ()) - {"text"},
        "audio": chat.audio is not None,
        "web_search_options": chat.web_search_options is not None,
        "moderation": chat.moderation is not None,
        "verbosity": chat.verbosity not in (None, "medium"),
    }
    refuse_unsupported(asked)
