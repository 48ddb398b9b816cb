"""Messages in the plain form that chat templates read. Every protocol translates its own into these."""

from contextlib import suppress
from typing import Any

import msgspec

from app.limits import is_nested_too_deeply

# A message has a `role` and a `content` string.
# It may also have `name`, `reasoning_content`, `tool_calls` and `tool_call_id`.
Message = dict[str, Any]


def tool_call(call_id: str | None, name: str, arguments: str | dict[str, Any] | None) -> dict[str, Any]:
    """An entry of `tool_calls`. Templates want the arguments as an object, but any other text is kept."""
    if isinstance(arguments, str):
        with suppress(ValueError, RecursionError):
            parsed = msgspec.json.decode(arguments, type=dict)
            if not is_nested_too_deeply(parsed):
                arguments = parsed
    return {"id": call_id or "", "type": "function", "function": {"name": name, "arguments": arguments or {}}}
