"""Puts tools, earlier calls and their results into a conversation, in a form that its template takes."""

import hashlib
import json
import re
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from app.chat.messages import Message
from app.chat.prompt.template import Template, TemplateRefusal
from app.chat.prompt.turns import merged
from app.chat.tools.syntax import HERMES, LLAMA3, MISTRAL, CallSyntax, pattern
from app.chat.tools.toolbox import Tool

RESULT = "<tool_response>\n%s\n</tool_response>"
# What a model is told when its template knows no tools.
LESSON = """\
You can use these tools:
{tools}

To use one, write its name and its arguments like this, and wait for the result:
{example}
{rule}"""
RULES = {False: "If no tool is needed, just answer.", True: "Use a tool now."}
# Unless it has seen a result put to use, a small model repeats the result or the call.
DEMONSTRATION: list[Message] = [
    {"role": "user", "content": "Show me how you would use a tool called lookup for Mont Blanc's height."},
    {"role": "assistant", "content": HERMES.write("lookup", '{"query": "height of Mont Blanc"}')},
    {"role": "user", "content": RESULT % "4806 m"},
    {"role": "assistant", "content": "Mont Blanc is 4806 m high."},
]


def detect_syntax(template: Template) -> CallSyntax | None:
    """The syntax in which a template writes a trial call, if it shows the tools too."""
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "trial", "arguments": {"key": 1}}}
    messages: list[Message] = [
        {"role": "user", "content": "Hello"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": "1", "tool_call_id": call["id"], "name": "trial"},
    ]
    parameters = {"type": "object", "properties": {"key": {"type": "integer", "description": "A key"}}}
    tools = [Tool("trial", "Its purpose", parameters).described()]
    try:
        text = template.render(messages, {"tools": tools}, opens_reply=True)
    except TemplateRefusal:
        return None
    written = (each for each in (HERMES, MISTRAL, LLAMA3) if re.search(pattern(each.first, ["trial"]), text))
    return next(written, None) if "Its purpose" in text else None


def taught(messages: list[Message], tools: list[dict[str, Any]], required: bool) -> list[Message]:
    """The messages for a template that knows no tools. The first system message gains a lesson on them."""
    start = 1 if messages[0]["role"] == "system" else 0
    system, turns = messages[:start], messages[start:]
    if tools:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = HERMES.write("NAME", '{"KEY": "VALUE"}')
        lesson = LESSON.format(tools=listing, example=example, rule=RULES[required])
        system = merged([*system, {"role": "system", "content": lesson}])
    shown = DEMONSTRATION if any(turn["role"] == "tool" for turn in turns) else []
    return system + shown + as_text(turns, HERMES)


def as_text(messages: list[Message], syntax: CallSyntax) -> list[Message]:
    """The messages with their calls written into the assistant's text, and their results into the user's."""
    plain: list[Message] = []
    for are_results, run in groupby(messages, key=lambda message: message["role"] == "tool"):
        if are_results:
            plain += merged([{"role": "user", "content": RESULT % result["content"]} for result in run])
        else:
            plain += [with_calls_written(message, syntax) for message in run]
    return plain


def with_calls_written(message: Message, syntax: CallSyntax) -> Message:
    functions = [call["function"] for call in message.get("tool_calls", ())]
    if not (calls := [syntax.write(each["name"], arguments_text(each["arguments"])) for each in functions]):
        return message
    return {"role": "assistant", "content": "\n".join(filter(None, [message["content"], *calls]))}


def arguments_text(arguments: Any) -> str:
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def own_forms(messages: list[Message], syntax: CallSyntax) -> Iterator[list[Message]]:
    """The forms of the messages to offer a template that knows tools, least changed first.

    Some templates take only one call a turn, or no text beside a call.
    """
    if syntax.short_ids:
        messages = list(map(with_short_ids, messages))
    yield messages
    if any("tool_calls" in message or message["role"] == "tool" for message in messages):
        yield [part for message in messages for part in one_thing_each(message)]
        yield as_text(messages, syntax)


def one_thing_each(message: Message) -> list[Message]:
    if not (calls := message.get("tool_calls")):
        return [message]
    text = [{"role": "assistant", "content": message["content"]}] if message["content"] else []
    return text + [{"role": "assistant", "content": "", "tool_calls": [call]} for call in calls]


def with_short_ids(message: Message) -> Message:
    def short(given: str) -> str:
        if re.fullmatch("[0-9A-Za-z]{9}", given):
            return given
        return hashlib.sha256(ascii(given).encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call["id"])} for call in message["tool_calls"]]}
    if message["role"] == "tool":
        return message | {"tool_call_id": short(message["tool_call_id"])}
    return message
