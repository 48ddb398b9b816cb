"""Decides how a model may call a request's tools."""

from typing import NamedTuple

from msgspec.structs import replace

from app.chat.tools.syntax import HERMES, TAUGHT, CallSyntax
from app.chat.tools.toolbox import Toolbox

# A model that was not trained on tools may go on to make up the result of its own call.
INVENTED_RESULTS = tuple(f"</tool_call>{gap}<tool_response>" for gap in ("", "\n", "\n\n"))


class ToolPlan(NamedTuple):
    toolbox: Toolbox
    syntax: CallSyntax = HERMES
    stops: tuple[str, ...] = ()


def plan_for_taught_model(toolbox: Toolbox, is_constrained: bool) -> ToolPlan:
    """A model with no syntax of its own has been taught Hermes's in the prompt, and needs more help."""
    if is_constrained:
        # When the grammar allows nothing but further calls, such a model goes on calling for ever.
        return ToolPlan(replace(toolbox, parallel=False), HERMES)
    return ToolPlan(toolbox, TAUGHT, INVENTED_RESULTS)
