"""Cuts a conversation down to the window, in a way that the next turn will mostly repeat."""

from bisect import bisect_left
from collections.abc import Callable
from itertools import accumulate, takewhile
from typing import NamedTuple

from app.chat.prompt.template import Message
from engine import PromptTooLong

Encode = Callable[[list[Message]], list[int]]
ELLIPSIS = "\n...\n"
# A system prompt that leaves fewer tokens than this is itself too long.
LEAST_ROOM = 32
TRIMS = 12


class Fitted(NamedTuple):
    tokens: list[int]
    dropped: int
    system_tokens: int  # how many of the first stay when the reply reaches the end of the window


def reply_room(window: int, max_tokens: int | None) -> int:
    return max(min(max_tokens, window // 2) if max_tokens else window // 4, 1)


class Truncation:
    def __init__(self, messages: list[Message], encode: Encode, context: int, max_tokens: int | None) -> None:
        first = next(
            (at for at, message in enumerate(messages) if message["role"] == "system"), len(messages)
        )
        self._system = list(takewhile(lambda message: message["role"] == "system", messages[first:]))
        self._turns = messages[:first] + messages[first + len(self._system) :]
        self._whole, self._encode, self._context = messages, encode, context
        self._opening, fixed = self._measure(self._with_user(""))
        self._trims_system = fixed > context - LEAST_ROOM
        self._free = context if self._trims_system else context - fixed
        self._budget = context - reply_room(self._free, max_tokens)

    def fit(self) -> Fitted:
        tokens, whole = self._measure(self._whole)
        if whole > self._budget:
            tokens = self._shortened(tokens, whole)
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(tokens, self._opening, strict=False))
        return Fitted(tokens, max(whole - len(tokens), 0), len(list(shared)))

    def _with_user(self, text: str) -> list[Message]:
        last: list[Message] = [{"role": "assistant", "content": ""}] * (
            self._whole[-1]["role"] == "assistant"
        )
        return [*self._system, {"role": "user", "content": text}, *last]

    def _measure(self, messages: list[Message]) -> tuple[list[int], int]:
        """The tokens and their number. Of a huge prompt there is only an estimate."""
        try:
            return (tokens := self._encode(messages)), len(tokens)
        except PromptTooLong as error:
            return [], error.tokens

    def _shortened(self, tokens: list[int], count: int) -> list[int]:
        kept = self._whole
        for cut in self._cuts():
            # Where the cut falls within one turn's calls, what the user asked for stays.
            asked = [turn for turn in self._turns[: cut + 1] if turn["role"] == "user"][-1:]
            kept = self._system + (asked if self._turns[cut]["role"] != "user" else []) + self._turns[cut:]
            tokens, count = self._measure(kept)
            if count <= self._budget:
                return tokens
        return self._trimmed(kept.copy(), tokens, count)

    def _cuts(self) -> list[int]:
        """Where to try to start, a stride apart. Strides count from the beginning, so they never move."""
        if not (allowed := allowed_cuts(self._turns)):
            return []
        sample = (
            "".join(turn["content"][: self._context] for turn in self._turns)[: self._context // 2] or "a"
        )
        per_character = max(self._measure(self._with_user(sample))[1] - len(self._opening), 1) / len(sample)
        sizes = (
            4 + per_character * (len(turn["content"]) + len(str(turn.get("tool_calls", ""))))
            for turn in self._turns
        )
        starts, stride = [0.0, *accumulate(sizes)], max(self._free // 3, 1)
        # A cut that leaves several windows' worth is not worth rendering.
        marks = range(max(int(starts[-1] - 3 * self._free) // stride, 1) * stride, int(starts[-1]), stride)
        places = {bisect_left(allowed, float(mark), key=lambda cut: starts[cut]) for mark in marks}
        return sorted({allowed[place] for place in places if place < len(allowed)} | {allowed[-1]})

    def _trimmed(self, messages: list[Message], tokens: list[int], count: int) -> list[int]:
        """The last resort: the longest texts lose their middles."""
        places = [at for at, each in enumerate(messages) if self._trims_system or each["role"] != "system"]
        for _ in range(TRIMS if places else 0):
            longest = max(len(messages[at]["content"]) for at in places)
            if count <= self._budget or longest <= 2 * len(ELLIPSIS):
                break
            room = self._budget - (0 if self._trims_system else len(self._opening))
            # A little under half at each end.
            ends = int(longest * 0.47 * room / (count - self._budget + room))
            for at in places:
                if len(text := messages[at]["content"]) > 2 * ends + len(ELLIPSIS):
                    messages[at] = messages[at] | {
                        "content": text[:ends] + ELLIPSIS + text[len(text) - ends :]
                    }
            tokens, count = self._measure(messages)
        if count >= self._context:
            raise PromptTooLong(count, self._context)
        return tokens


def allowed_cuts(turns: list[Message]) -> list[int]:
    """At a user's message, or after the last, at the assistant's. Never between a call and its result."""
    last_user = max((at for at, turn in enumerate(turns) if turn["role"] == "user"), default=0)
    cuts, awaits_call = [], False
    for at in range(len(turns) - 1, 0, -1):
        role = turns[at]["role"]
        awaits_call = role == "tool" or (awaits_call and role != "assistant")
        if not awaits_call and (role == "user" or (at > last_user and role == "assistant")):
            cuts.append(at)
    return cuts[::-1]
