"""The JSON of completions."""

from typing import Annotated, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from app.api.openai.constraints import ResponseFormat
from app.api.openai.request import GenerationRequest
from app.api.openai.structs import Codes, StreamOptions, Timings, Usage
from app.limits import TopLogprobs


class CompletionRequest(GenerationRequest, kw_only=True):
    prompt: str | Annotated[list[str | int | list[int]], Meta(min_length=1)] | None = None
    stream_options: StreamOptions | None = None
    suffix: str | None = None
    echo: bool | None = None
    logprobs: TopLogprobs | None = None
    response_format: ResponseFormat | None = None

    # Known so that it can be refused, since ignoring it would change the reply.
    best_of: int | None = None


class CompletionLogprobs(Struct):
    """An echoed prompt's first token has nothing before it, and so nulls."""

    tokens: list[str] = []
    token_logprobs: list[float | None] = []
    top_logprobs: list[dict[str, float] | None] = []
    text_offset: list[int] = []


class CompletionChoice(Struct):
    index: int
    text: str
    logprobs: CompletionLogprobs | None
    finish_reason: Literal["stop", "length"] | None
    codes: Codes | UnsetType = UNSET


class Completion(Struct, tag_field="object", tag="text_completion"):
    """A whole reply, or a chunk of one."""

    id: str
    created: int
    model: str
    choices: list[CompletionChoice]
    usage: Usage | UnsetType = UNSET
    timings: Timings | UnsetType = UNSET
