"""The items that responses and conversations are made of.

All but `InputItem` are stored as their JSON, so a field that is added needs a default.
"""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct

from app import limits
from app.api.openai.content import ContentPart
from app.api.openai.logprobs import TokenLogprob

Role = Literal["system", "developer", "user", "assistant"]
ItemStatus = Literal["in_progress", "completed", "incomplete"]


class InputItem(Struct):
    """Any item, as clients send it. A message may leave out its type."""

    type: str | None = None
    id: str | None = None
    role: Role | None = None
    content: str | list[ContentPart] | None = None
    summary: list[ContentPart] | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: str | list[ContentPart] | None = None


InputItems = Annotated[list[InputItem], Meta(max_length=limits.MESSAGES)]


class InputText(Struct, tag="input_text"):
    text: str


class OutputText(Struct, tag="output_text"):
    text: str
    annotations: list[Any] = []
    logprobs: list[TokenLogprob] = []


class ReasoningText(Struct, tag="reasoning_text"):
    text: str


class MessageItem(Struct, tag="message"):
    id: str
    role: Role
    content: list[InputText | OutputText]
    status: ItemStatus = "completed"


class ReasoningItem(Struct, tag="reasoning"):
    id: str
    content: list[ReasoningText]
    summary: list[Any] = []
    status: ItemStatus = "completed"


class FunctionCall(Struct, tag="function_call"):
    id: str
    call_id: str
    name: str
    arguments: str
    status: ItemStatus = "completed"


class FunctionOutput(Struct, tag="function_call_output"):
    id: str
    call_id: str
    output: str
    status: ItemStatus = "completed"


OutputItem = MessageItem | ReasoningItem | FunctionCall
Item = OutputItem | FunctionOutput
