"""Translates a request's tools and its choice among them."""

import json

from app.api.messages.content import lines, present
from app.api.messages.structs import MessagesRequest, MessagesTool, MessagesToolChoice
from app.chat.tools.toolbox import Tool, Toolbox, choose_tools
from app.errors import ApiError, unsupported


def is_usable(tool: MessagesTool) -> bool:
    """Anthropic's own tools run on its servers, or have schemas that only its models know."""
    is_clients_own = tool.type in (None, "custom")
    is_for_the_model = tool.allowed_callers is None or "direct" in tool.allowed_callers
    return is_clients_own and is_for_the_model


def ignored_tools(body: MessagesRequest) -> list[str]:
    names = [tool.name or tool.type or "" for tool in body.tools or () if not is_usable(tool)]
    return names + [server.name for server in body.mcp_servers or ()]


def toolbox_of(body: MessagesRequest) -> Toolbox:
    """Deferred tools are shown from the start, since adding one later would change the cached prefix."""
    offered = enumerate(body.tools or ())
    tools = [tool_of(tool, f"tools[{index}]") for index, tool in offered if is_usable(tool)]
    choice = body.tool_choice or MessagesToolChoice("auto")
    parallel = not choice.disable_parallel_tool_use
    ignored = ignored_tools(body)
    match choice.type:
        case "tool":
            name = present(choice.name, "tool_choice.name")
            if name in ignored:
                raise cannot_require(name)
            return choose_tools(tools, "required", [name], parallel=False)
        case "any":
            if ignored and not tools:
                raise cannot_require(ignored[0])
            return choose_tools(tools, "required", None, parallel)
        case mode:
            return choose_tools(tools, mode, None, parallel)


def tool_of(tool: MessagesTool, param: str) -> Tool:
    # Templates have no place for examples but the description.
    examples = [f"Example: {json.dumps(each, ensure_ascii=False)}" for each in tool.input_examples or ()]
    return Tool(
        name=present(tool.name, f"{param}.name"),
        description=lines(tool.description, *examples),
        parameters=present(tool.input_schema, f"{param}.input_schema"),
        strict=bool(tool.strict),
    )


def cannot_require(name: str) -> ApiError:
    message = f"The server tool {name[:128]!r} is not supported. Require a tool that the client runs."
    return unsupported("tool_choice", message)
