"""The route of completions."""

from litestar.types import ASGIApp

from app.api.completions.structs import Completion, CompletionRequest
from app.api.completions.translate import prepare
from app.api.completions.writer import CompletionWriter
from app.api.openai.constraints import naming_guided_field
from app.api.openai.errors import openai_errors
from app.errors import Subject
from app.http.context import Context
from app.http.reply import Reply
from app.http.routing import Router

router = Router(openai_errors({Subject.PROMPT: "prompt", Subject.SCHEMA: "response_format"}))


@router.route(
    "POST",
    "/v1/completions",
    request=CompletionRequest,
    response=Completion,
    chunk=Completion,
    runs_model=True,
)
async def create_completion(context: Context) -> ASGIApp:
    """Continue or score a text."""
    body, lease = await context.admit(CompletionRequest)
    with naming_guided_field(body):
        prepared = await context.prepare(prepare, body, lease.served, context.allowance)
    generation = context.generate(lease, prepared.request, prepared.dropped_tokens)
    writer = CompletionWriter(body, prepared, lease, generation.stats)
    return Reply(generation, writer, context.allowance).sender(streamed=bool(body.stream))
