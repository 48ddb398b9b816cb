"""The JSON of chat completions."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from app import limits
from app.api.openai.constraints import ResponseFormat
from app.api.openai.content import ContentPart
from app.api.openai.custom_tools import InputGrammar
from app.api.openai.request import GenerationRequest
from app.api.openai.structs import (
    Codes,
    CodesPart,
    StreamOptions,
    TextPart,
    Timings,
    TokenLogprob,
    ToolName,
    Usage,
)
from app.chat.reply import FinishReason
from app.limits import TopLogprobs


class FunctionDefinition(Struct):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class CustomFormat(Struct):
    type: Literal["text", "grammar"]
    grammar: InputGrammar | None = None


class CustomDefinition(Struct):
    name: ToolName
    description: str | None = None
    format: CustomFormat | None = None


class ChatTool(Struct):
    type: Literal["function", "custom"] = "function"
    function: FunctionDefinition | None = None
    custom: CustomDefinition | None = None


class FunctionName(Struct):
    name: ToolName


class NamedFunction(Struct, tag="function"):
    function: FunctionName

    @property
    def name(self) -> str:
        return self.function.name


class NamedCustom(Struct, tag="custom"):
    custom: FunctionName

    @property
    def name(self) -> str:
        return self.custom.name


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedFunction | NamedCustom]


class SomeTools(Struct, tag="allowed_tools"):
    allowed_tools: AllowedTools


ToolChoice = Literal["none", "auto", "required"] | NamedFunction | NamedCustom | SomeTools


class EarlierFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class Custom(Struct):
    name: str
    input: str


class EarlierCall(Struct):
    function: EarlierFunction | None = None
    custom: Custom | None = None
    id: str | None = None


class Function(Struct):
    name: str
    arguments: str


class ToolCall(Struct, tag="function"):
    id: str
    function: Function


class CustomToolCall(Struct, tag="custom"):
    id: str
    custom: Custom


class CustomDelta(Struct):
    name: str | UnsetType = UNSET
    input: str = ""


class FunctionDelta(Struct):
    name: str | UnsetType = UNSET
    arguments: str = ""


class ToolCallDelta(Struct, kw_only=True):
    index: int
    id: str | UnsetType = UNSET
    type: Literal["function", "custom"] | UnsetType = UNSET
    function: FunctionDelta | UnsetType = UNSET
    custom: CustomDelta | UnsetType = UNSET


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
