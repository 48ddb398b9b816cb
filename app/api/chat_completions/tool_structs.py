"""Tools and response formats, as chat completions have them."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from app.api.openai.structs import ToolName


class FunctionDefinition(Struct):
    name: ToolName
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class ChatTool(Struct):
    type: Literal["function"] = "function"
    function: FunctionDefinition | None = None


class FunctionName(Struct):
    name: ToolName


class NamedTool(Struct, tag="function"):
    function: FunctionName


class AllowedTools(Struct):
    mode: Literal["auto", "required"]
    tools: list[NamedTool]


class SomeTools(Struct, tag="allowed_tools"):
    allowed_tools: AllowedTools


ToolChoice = Literal["none", "auto", "required"] | NamedTool | SomeTools


class EarlierFunction(Struct):
    name: str
    arguments: str | dict[str, Any] | None = None


class EarlierCall(Struct):
    function: EarlierFunction
    id: str | None = None


class Function(Struct):
    name: str
    arguments: str


class ToolCall(Struct, tag="function"):
    id: str
    function: Function


class FunctionDelta(Struct):
    name: str | UnsetType = UNSET
    arguments: str = ""


class ToolCallDelta(Struct, kw_only=True):
    index: int
    id: str | UnsetType = UNSET
    type: Literal["function"] | UnsetType = UNSET
    function: FunctionDelta
