"""The JSON of a message, whole or as events."""

from typing import Any, Literal

from msgspec import Struct

StopReason = Literal["end_turn", "max_tokens", "stop_sequence", "tool_use", "model_context_window_exceeded"]


class TextBlock(Struct, tag="text"):
    text: str


class ThinkingBlock(Struct, tag="thinking"):
    thinking: str
    signature: str


class ToolUseBlock(Struct, tag="tool_use"):
    id: str
    name: str
    input: dict[str, Any]


Block = TextBlock | ThinkingBlock | ToolUseBlock


class ThinkingUsage(Struct):
    thinking_tokens: int


class MessagesUsage(Struct):
    """`input_tokens` leaves out the cached tokens. Writing to the cache is not counted apart."""

    input_tokens: int
    cache_read_input_tokens: int
    output_tokens: int
    output_tokens_details: ThinkingUsage
    cache_creation_input_tokens: int = 0


class MessagesReply(Struct, tag="message"):
    id: str
    model: str
    content: list[Block]
    stop_reason: StopReason | None
    stop_sequence: str | None
    usage: MessagesUsage
    role: Literal["assistant"] = "assistant"


class MessagesTokenCount(Struct):
    input_tokens: int


class TextBlockDelta(Struct, tag="text_delta"):
    text: str


class ThinkingBlockDelta(Struct, tag="thinking_delta"):
    thinking: str


class SignatureDelta(Struct, tag="signature_delta"):
    signature: str


class InputJsonDelta(Struct, tag="input_json_delta"):
    partial_json: str


BlockDelta = TextBlockDelta | ThinkingBlockDelta | SignatureDelta | InputJsonDelta


class Ending(Struct):
    stop_reason: StopReason
    stop_sequence: str | None = None


class NamedEvent(Struct):
    @property
    def type(self) -> str:
        return str(self.__struct_config__.tag)


class MessageStart(NamedEvent, tag="message_start"):
    message: MessagesReply


class ContentBlockStart(NamedEvent, tag="content_block_start"):
    index: int
    content_block: Block


class ContentBlockDelta(NamedEvent, tag="content_block_delta"):
    index: int
    delta: BlockDelta


class ContentBlockStop(NamedEvent, tag="content_block_stop"):
    index: int


class MessageDelta(NamedEvent, tag="message_delta"):
    delta: Ending
    usage: MessagesUsage


class MessageStop(NamedEvent, tag="message_stop"):
    pass


class Ping(NamedEvent, tag="ping"):
    pass


BlockEvent = ContentBlockStart | ContentBlockDelta | ContentBlockStop
MessagesEvent = MessageStart | BlockEvent | MessageDelta | MessageStop | Ping
