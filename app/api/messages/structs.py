"""The JSON of a request for a message."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from app import limits
from app.api.openai.reasoning import ReasoningRequest, ThinkingConfig
from app.api.openai.structs import ToolName
from app.chat.reasoning import Effort
from app.limits import Share, Stop, Temperature


class DocumentSource(Struct):
    type: str
    data: str | None = None
    content: "str | list[InputBlock] | None" = None


class InputBlock(Struct):
    """Every type of block in one struct, so that a type which cannot be read is refused by its name."""

    type: str
    text: str | None = None
    # thinking
    thinking: str | None = None
    signature: str | None = None
    # tool_use
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    # tool_result and tool_reference
    tool_use_id: str | None = None
    content: "str | list[InputBlock] | None" = None
    is_error: bool | None = None
    status: str | None = None
    tool_name: str | None = None
    # document and search_result
    source: str | DocumentSource | None = None
    title: str | None = None
    context: str | None = None


class OutputFormat(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class OutputConfig(Struct):
    effort: Effort | None = None
    format: OutputFormat | None = None
    task_budget: Any = None  # known so that it can be refused


class InputTurn(Struct):
    role: Literal["user", "assistant", "system"]
    content: str | list[InputBlock] | None = None
    images: list[Any] | None = None
    # Only a system message has these.
    clear_at: Literal["next_user_message", "never"] | None = None
    output_config: OutputConfig | None = None


class MessagesTool(Struct):
    """A client's own tool, or with another `type`, one that only Anthropic's models and servers know."""

    type: str | None = None
    name: ToolName | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    input_examples: list[dict[str, Any]] | None = None
    strict: bool | None = None
    allowed_callers: list[str] | None = None


class MessagesToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: ToolName | None = None
    disable_parallel_tool_use: bool | None = None


class McpServer(Struct):
    name: str


class MessagesRequest(ReasoningRequest, kw_only=True):
    model: str | None = None
    messages: Annotated[list[InputTurn], Meta(min_length=1, max_length=limits.MESSAGES)]
    system: str | list[InputBlock] | None = None
    stream: bool | None = None
    max_tokens: Annotated[int, Meta(ge=0)] | None = None
    stop_sequences: Annotated[list[Stop], Meta(max_length=limits.STOPS)] | None = None
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: int | None = None
    tools: Annotated[list[MessagesTool], Meta(max_length=limits.TOOLS)] | None = None
    tool_choice: MessagesToolChoice | None = None
    mcp_servers: Annotated[list[McpServer], Meta(max_length=limits.TOOLS)] | None = None
    thinking: ThinkingConfig | None = None
    output_config: OutputConfig | None = None
    output_format: OutputFormat | None = None  # the older place of `output_config.format`

    # Anthropic's API lacks these. They mean what they do in chat completions.
    seed: int | None = None
    cache_salt: Annotated[str, Meta(max_length=1024)] | None = None

    # Known so that they can be refused, since ignoring them would change the reply.
    container: Any = None
    compaction: Any = None
    thread: Any = None
    resumption: Any = None
