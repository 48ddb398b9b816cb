"""The tools of one request, whichever endpoint it came through."""

from collections import Counter
from typing import Any

from msgspec import Struct

from app.errors import ApiError


class Tool(Struct, frozen=True):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool = False

    def described(self) -> dict[str, Any]:
        """As chat templates expect it. Some read every key without asking."""
        parameters = self.parameters or {"type": "object", "properties": {}}
        function = {"name": self.name, "description": self.description or "", "parameters": parameters}
        return {"type": "function", "function": function}


class Toolbox(Struct, frozen=True):
    tools: list[Tool] = []  # those that may be called
    required: bool = False
    parallel: bool = True
    bare: bool = False  # the whole answer may be one call without its markers


def toolbox(tools: list[Tool], mode: str, only: list[str] | None, parallel: bool) -> Toolbox:
    """`mode` is auto, required or none. `only` narrows the tools by name."""
    names = Counter(tool.name for tool in tools)
    if twice := [name for name in names if names[name] > 1]:
        raise ApiError(f"Two tools are called {twice[0]!r}. Give each a name of its own.", param="tools")
    if unknown := [name for name in only or () if name not in names]:
        raise ApiError(
            f"'tool_choice' names {unknown[0]!r}, which is not among 'tools'.", param="tool_choice"
        )
    allowed = [tool for tool in tools if mode != "none" and (only is None or tool.name in only)]
    if mode == "required" and not allowed:
        raise ApiError(
            "'tool_choice' requires a call, but there is no tool. Add one to 'tools'.", param="tool_choice"
        )
    return Toolbox(allowed, mode == "required", parallel)
