"""The JSON of chat completions."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from app import limits
from app.api.chat_completions.tool_structs import (
    ChatTool,
    CustomToolCall,
    EarlierCall,
    EarlierFunction,
    ToolCall,
    ToolCallDelta,
    ToolChoice,
)
from app.api.openai.answer_format import ResponseFormat
from app.api.openai.audio import Codes, CodesPart, TextPart
from app.api.openai.content import ContentPart
from app.api.openai.logprobs import TokenLogprob
from app.api.openai.request import GenerationRequest
from app.api.openai.structs import StreamOptions
from app.api.openai.usage import Timings, Usage
from app.chat.reply import FinishReason
from app.limits import TopLogprobs


class ChatMessage(Struct):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: str | list[ContentPart] | None = None
    name: str | None = None
    refusal: str | None = None
    tool_calls: list[EarlierCall] | None = None
    function_call: EarlierFunction | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    reasoning: Any = None
    thinking: Any = None  # Ollama's name for the reasoning
    images: list[Any] | None = None
    audio: Any = None


class Prediction(Struct):
    content: str | list[ContentPart]
    type: Literal["content"] = "content"


class ChatRequest(GenerationRequest, kw_only=True):
    messages: Annotated[list[ChatMessage], Meta(min_length=1, max_length=limits.MESSAGES)]
    stream_options: StreamOptions | None = None
    max_completion_tokens: int | None = None
    logprobs: bool | None = None
    top_logprobs: TopLogprobs | None = None
    prediction: Prediction | None = None
    continue_final_message: bool | None = None
    tools: Annotated[list[ChatTool], Meta(max_length=limits.TOOLS)] | None = None
    tool_choice: ToolChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat | None = None

    # Known so that they can be refused, since ignoring them would change the reply.
    functions: list[Any] | None = None
    function_call: Any = None
    modalities: list[str] | None = None
    audio: Any = None
    web_search_options: Any = None
    moderation: Any = None
    verbosity: Literal["low", "medium", "high"] | None = None


class Logprobs(Struct):
    content: list[TokenLogprob]
    refusal: None = None


class ReplyMessage(Struct, tag_field="role", tag="assistant"):
    content: str | None
    refusal: None = None
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[ToolCall | CustomToolCall] | UnsetType = UNSET
    parts: list[TextPart | CodesPart] | UnsetType = UNSET


class Choice(Struct):
    index: int
    message: ReplyMessage
    logprobs: Logprobs | None
    finish_reason: FinishReason


class ChatCompletion(Struct, tag_field="object", tag="chat.completion"):
    id: str
    created: int
    model: str
    choices: list[Choice]
    usage: Usage
    timings: Timings


class Delta(Struct):
    role: Literal["assistant"] | UnsetType = UNSET
    content: str | UnsetType = UNSET
    reasoning_content: str | UnsetType = UNSET
    tool_calls: list[ToolCallDelta] | UnsetType = UNSET
    codes: Codes | UnsetType = UNSET


class ChunkChoice(Struct):
    index: int
    delta: Delta
    logprobs: Logprobs | None = None
    finish_reason: FinishReason | None = None


class ChatChunk(Struct, tag_field="object", tag="chat.completion.chunk"):
    id: str
    created: int
    model: str
    choices: list[ChunkChoice]
    usage: Usage | UnsetType = UNSET
    timings: Timings | UnsetType = UNSET
