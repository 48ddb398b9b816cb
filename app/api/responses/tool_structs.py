"""The JSON of a response's tools and tool choice."""

from typing import Annotated, Any, Literal

from msgspec import UNSET, Meta, Struct, UnsetType

from app import limits
from app.api.openai.custom_tools import InputGrammar
from app.api.openai.structs import ToolName


class TextInput(Struct, tag="text"):
    pass


class GrammarInput(InputGrammar, tag="grammar"):
    pass


class PlainTool(Struct):
    """A function, a custom tool or a hosted one."""

    type: str
    name: ToolName | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: TextInput | GrammarInput | UnsetType | None = UNSET  # of a custom tool's input
    allowed_callers: list[str] | UnsetType | None = UNSET


class ResponseTool(PlainTool):
    """Any tool, or a namespace of them."""

    tools: Annotated[list[PlainTool], Meta(max_length=limits.TOOLS)] | UnsetType | None = UNSET


ResponseTools = Annotated[list[ResponseTool], Meta(max_length=limits.TOOLS)]


class ChosenTool(Struct, omit_defaults=True):
    type: str
    name: ToolName | None = None
    namespace: ToolName | None = None


class ToolSelection(ChosenTool, omit_defaults=True):
    """One tool, or with the type `allowed_tools` a list of them."""

    mode: Literal["auto", "required"] | None = None
    tools: Annotated[list[ChosenTool], Meta(max_length=limits.TOOLS)] | None = None


ResponseToolChoice = Literal["none", "auto", "required"] | ToolSelection
