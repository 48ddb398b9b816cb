"""Reshapes a conversation for a template that insists on an order of turns, or would drop some."""

import re
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby

from app.prompt.template import Message, Refused

Render = Callable[[Sequence[Message]], str]


def fit_turns(messages: list[Message], render: Render) -> list[Message]:
    """The least changed form of the conversation that the template renders in full."""
    refusal = Refused()
    for form in forms(messages):
        # A tag stands in for each text, because a template may rewrite the real one.
        tagged = [message | {"content": f"turn{index}tag"} for index, message in enumerate(form)]
        try:
            shown = set(map(int, re.findall(r"turn(\d+)tag", render(tagged))))
        except Refused as error:
            refusal = error
            continue
        if not (dropped := [message for index, message in enumerate(form) if index not in shown]):
            return form
        refusal = Refused(f"it leaves out a message of the role {dropped[0]['role']}")
    raise refusal


def forms(messages: list[Message]) -> Iterator[list[Message]]:
    yield messages
    system = [message for message in messages if message["role"] == "system"]
    turns = [message for message in messages if message["role"] != "system"]
    yield merged(system) + turns
    yield merged(system) + user_first(merged(turns))
    yield user_first(merged([message | {"role": "user"} for message in system] + turns))


def merged(messages: list[Message]) -> list[Message]:
    """Join neighbours of one role."""
    joined = []
    for _, run in groupby(messages, key=lambda message: message["role"]):
        first, *rest = run
        joined.append(first | {"content": "\n\n".join(each["content"] for each in [first, *rest])})
    return joined


def user_first(turns: list[Message]) -> list[Message]:
    return turns if turns and turns[0]["role"] == "user" else [{"role": "user", "content": ""}, *turns]
