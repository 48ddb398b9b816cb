"""Tools and response formats, as chat completions have them."""

from typing import Any, Literal

from msgspec import UNSET, Struct, UnsetType

from app.api.openai.custom_tools import InputGrammar
from app.api.openai.structs import ToolName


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
