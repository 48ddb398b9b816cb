"""Reshapes a conversation for a template that insists on an order of turns, or would drop some."""

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, groupby

from app.chat.messages import Message
from app.chat.prompt.template import TemplateRefusal

Render = Callable[[Sequence[Message]], str]


def fit_turns(variants: Iterable[list[Message]], render: Render) -> list[Message]:
    """The first form of a conversation, least changed first, of which the template shows every message."""
    refusal = TemplateRefusal()
    for form in chain.from_iterable(map(forms, variants)):
        # A tag stands in for each text, because a template may rewrite the real one.
        with_text = [index for index, each in enumerate(form) if each["content"] or "tool_calls" not in each]
        tagged = form.copy()
        for index in with_text:
            tagged[index] = form[index] | {"content": f"turn{index}tag"}
        try:
            shown = set(map(int, re.findall(r"turn(\d+)tag", render(tagged))))
        except TemplateRefusal as error:
            refusal = error
            continue
        if not (dropped := [form[index] for index in with_text if index not in shown]):
            return form
        refusal = TemplateRefusal(f"it leaves out a message of the role {dropped[0]['role']}")
    raise refusal


def forms(messages: list[Message]) -> Iterator[list[Message]]:
    yield messages
    system = [message for message in messages if message["role"] == "system"]
    turns = [message for message in messages if message["role"] != "system"]
    yield merged(system) + turns
    yield merged(system) + user_first(merged(turns))
    yield user_first(merged([message | {"role": "user"} for message in system] + turns))


def merged(messages: list[Message]) -> list[Message]:
    """Join neighbours of one role, unless they hold calls or results."""

    def merge_key(message: Message) -> object:
        stands_alone = "tool_calls" in message or message["role"] == "tool"
        return object() if stands_alone else message["role"]

    joined = []
    for _, run in groupby(messages, key=merge_key):
        first, *rest = run
        joined.append(first | {"content": "\n\n".join(each["content"] for each in [first, *rest])})
    return joined


def user_first(turns: list[Message]) -> list[Message]:
    return turns if turns and turns[0]["role"] == "user" else [{"role": "user", "content": ""}, *turns]
