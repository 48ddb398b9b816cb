"""`POST /v1/completions`: from the wire to an engine request."""

from typing import Any

from litestar import Request as HttpRequest
from litestar import post
from litestar.di import NamedDependency
from litestar.types import ASGIApp
from msgspec.structs import replace

from app import limits
from app.api.completions.structs import CompletionRequest
from app.api.completions.writer import CompletionWriter
from app.chat.prompt.truncation import reply_room
from app.errors import ApiError, unsupported
from app.http.body import decode
from app.http.exchange import Exchange
from app.http.reply import reply
from app.serving.service import Service
from engine import PromptTooLong, Request

DEFAULT_MAX_TOKENS = 16  # OpenAI's, for this route alone
Prompt = str | list[int]


@post("/v1/completions")
async def create_completion(
    request: HttpRequest[Any, Any, Any], service: NamedDependency[Service]
) -> ASGIApp:
    try:
        body, prompts, work, dropped = await service.prepare(prepare, await request.body(), service)
        generation = service.start(work, Exchange.of(request.scope), dropped)
    except PromptTooLong as error:
        raise ApiError.too_long(error, "prompt") from None
    name = service.served_name(body.model)
    writer = CompletionWriter(body, prompts, work, name, service.model.tokenizer, generation.tally)
    return reply(generation, writer, streamed=bool(body.stream))


def prepare(raw: bytes, service: Service) -> tuple[CompletionRequest, list[Prompt], Request, int | None]:
    """All the work that grows with the size of the request, kept off the event loop."""
    body = decode(raw, CompletionRequest)
    service.served_name(body.model)
    choices, prompts = body.n or 1, prompts_of(body)
    if body.suffix:
        raise unsupported("suffix", "This server cannot fill in before a 'suffix'. Leave it out.")
    if (body.best_of or 1) > choices:
        raise unsupported("best_of", "This server does not rank choices. Leave 'best_of' out, and raise 'n'.")
    if len(prompts) * choices > limits.BATCH_CHOICES:
        message = f"The prompts times 'n' may be at most {limits.BATCH_CHOICES}. Send fewer at once."
        raise ApiError(message, param="prompt", code="invalid_value")
    sampling = service.sampling(body)
    # With `echo`, a limit of 0 is how a text is scored.
    limit = 0 if body.echo and body.max_tokens == 0 else sampling.max_tokens or DEFAULT_MAX_TOKENS
    # An echo would no longer be of what the model read.
    truncates, keeps = service.truncates and not body.echo, len(service.model.tokenizer.start)
    whole = kept = [tokens_of(prompt, service, truncates) for prompt in prompts]
    if truncates:
        room = max(service.model.context - reply_room(service.model.context, limit) - keeps, 1)
        kept = [tokens[:keeps] + tokens[keeps:][-room:] for tokens in whole]
    request = Request(
        prompts=kept,
        cache_salt=body.cache_salt or "",
        keeps=keeps if truncates else None,
        sampling=replace(sampling, max_tokens=limit),
        choices=choices,
        top_logprobs=body.logprobs,
        scores_prompt=bool(body.echo) and body.logprobs is not None,
    )
    return body, prompts, request, sum(map(len, whole)) - sum(map(len, kept)) if truncates else None


def prompts_of(body: CompletionRequest) -> list[Prompt]:
    if not isinstance(body.prompt, list):
        return [body.prompt or ""]
    batch = [each for each in body.prompt if not isinstance(each, int)]
    if batch and len(batch) < len(body.prompt):
        message = "'prompt' mixes token ids with whole prompts. Put each prompt's ids in a list of their own."
        raise ApiError(message, param="prompt", code="invalid_value")
    return batch or [[each for each in body.prompt if isinstance(each, int)]]


def tokens_of(prompt: Prompt, service: Service, any_length: bool) -> list[int]:
    tokens = service.prompter.raw(prompt, any_length) if isinstance(prompt, str) else prompt
    if not tokens:
        raise ApiError("'prompt' is empty. Give the model some text to go on from.", param="prompt")
    if min(tokens) < 0 or max(tokens) >= service.model.size:
        message = f"The token ids in 'prompt' must be from 0 to {service.model.size - 1}."
        raise ApiError(message, param="prompt", code="invalid_value")
    if len(tokens) > service.model.context and not any_length:
        raise PromptTooLong(len(tokens), service.model.context)
    return tokens
