"""`POST /v1/chat/completions`: from the wire to an engine request."""

import asyncio
from typing import Any

from litestar import Request as HttpRequest
from litestar import post
from litestar.di import NamedDependency
from litestar.types import ASGIApp

from app.errors import ApiError, unsupported
from app.http.exchange import Exchange
from app.http.reply import reply
from app.prompt.messages import plain_messages, text_of
from app.routes.chat_writer import ChatWriter
from app.service import Service
from app.wire.chat import ChatRequest
from app.wire.decode import decode
from engine import Request


@post("/v1/chat/completions")
async def create_chat_completion(
    request: HttpRequest[Any, Any, Any], service: NamedDependency[Service]
) -> ASGIApp:
    chat, work = await asyncio.to_thread(prepare, await request.body(), service)
    generation = service.start(work, Exchange.of(request.scope))
    writer = ChatWriter(chat, service.served_name(chat.model), service.model, generation.tally)
    return reply(generation, writer, streamed=bool(chat.stream))


def prepare(body: bytes, service: Service) -> tuple[ChatRequest, Request]:
    """All the work that grows with the size of the request, kept off the event loop."""
    chat = decode(body, ChatRequest)
    service.served_name(chat.model)
    refuse_unsupported(chat)
    if chat.top_logprobs and not chat.logprobs:
        raise ApiError("'top_logprobs' needs 'logprobs' to be true.", param="top_logprobs")
    if chat.max_completion_tokens and chat.max_completion_tokens > 0:
        chat.max_tokens = chat.max_completion_tokens
    continues = bool(chat.continue_final_message)
    predicted = text_of(chat.prediction.content, "prediction.content") if chat.prediction else ""
    return chat, Request(
        sampling=service.sampling(chat, service.prompter.format.stops),
        prompts=[
            service.prompter.prompt(plain_messages(chat.messages), chat.chat_template_kwargs, continues)
        ],
        choices=chat.n or 1,
        top_logprobs=(chat.top_logprobs or 0) if chat.logprobs else None,
        drops_space=service.prompter.pads_reply and not continues,
        prediction=service.prompter.prediction(predicted),
    )


def refuse_unsupported(chat: ChatRequest) -> None:
    asked = {
        "tools": chat.tools and chat.tool_choice != "none",
        "tool_choice": chat.tool_choice not in (None, "none", "auto"),
        "functions": chat.functions,
        "response_format": chat.response_format and chat.response_format.get("type") != "text",
        "reasoning_effort": chat.reasoning_effort not in (None, "none"),
        "modalities": set(chat.modalities or ()) - {"text"},
        "audio": chat.audio is not None,
        "web_search_options": chat.web_search_options is not None,
        "moderation": chat.moderation is not None,
        "verbosity": chat.verbosity not in (None, "medium"),
    }
    for name, is_asked in asked.items():
        if is_asked:
            raise unsupported(name, f"This server does not support that value of '{name}'. Leave it out.")
