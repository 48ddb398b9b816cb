"""Cuts a conversation down to the context window, so that the next turn mostly hits the prefix cache."""

from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from itertools import accumulate, takewhile
from typing import NamedTuple

from app.chat.messages import Message, newest_user
from engine import PromptTooLong

Encode = Callable[[list[Message]], list[int]]
ELLIPSIS = "\n...\n"
# A system prompt that leaves fewer tokens than this is refused as too long.
MIN_ROOM = 32
MAX_TRIMS = 12
# A trimmed text keeps a little under half of its allowance at each end, so that one trim is usually enough.
END_SHARE = 0.47
TEMPLATE_TOKENS_PER_TURN = 4


class Fitted(NamedTuple):
    tokens: list[int]
    dropped: int
    system_tokens: int  # the leading tokens that a context shift must keep


class Measured(NamedTuple):
    tokens: list[int]  # empty if the prompt is too huge to tokenise
    length: int  # an estimate in that case


def reply_room(window: int, max_tokens: int | None) -> int:
    """How many of the window's tokens truncation leaves free for the reply."""
    wanted = min(max_tokens, window // 2) if max_tokens else window // 4
    return max(wanted, 1)


class Truncation:
    def __init__(self, messages: list[Message], encode: Encode, context: int, max_tokens: int | None) -> None:
        self._messages = messages
        self._encode = encode
        self._context = context
        roles = [message["role"] for message in messages]
        first_system = roles.index("system") if "system" in roles else len(messages)
        self._system = list(takewhile(lambda message: message["role"] == "system", messages[first_system:]))
        self._turns = messages[:first_system] + messages[first_system + len(self._system) :]

        # This is what every prompt costs, however few turns it keeps.
        self._skeleton, overhead = self._measure(self._with_only(""))
        self._trims_system = overhead > context - MIN_ROOM
        self._free = context if self._trims_system else context - overhead
        self._budget = context - reply_room(self._free, max_tokens)

    def fit(self) -> Fitted:
        whole = self._measure(self._messages)
        tokens = whole.tokens if whole.length <= self._budget else self._drop_turns(whole)
        shared = takewhile(lambda pair: pair[0] == pair[1], zip(tokens, self._skeleton, strict=False))
        return Fitted(tokens, max(whole.length - len(tokens), 0), len(list(shared)))

    def _with_only(self, user_text: str) -> list[Message]:
        messages = [*self._system, {"role": "user", "content": user_text}]
        if self._messages[-1]["role"] == "assistant":
            messages.append({"role": "assistant", "content": ""})  # it may be the one to continue
        return messages

    def _measure(self, messages: list[Message]) -> Measured:
        try:
            tokens = self._encode(messages)
        except PromptTooLong as error:
            return Measured([], error.tokens)
        return Measured(tokens, len(tokens))

    def _drop_turns(self, measured: Measured) -> list[int]:
        cuts = self._cuts()
        if not cuts:
            return self._trim_texts(self._messages.copy(), measured)
        measure_from = cache(lambda cut: self._measure(self._from(cut)))
        first_that_fits = bisect_left(cuts, True, key=lambda cut: measure_from(cut).length <= self._budget)
        if first_that_fits < len(cuts):
            return measure_from(cuts[first_that_fits]).tokens
        return self._trim_texts(self._from(cuts[-1]), measure_from(cuts[-1]))

    def _from(self, cut: int) -> list[Message]:
        turns = self._turns[cut:]
        if turns[0]["role"] != "user":
            # The cut falls among one turn's tool calls, so the user's message that began them stays.
            turns = [turn for turn in self._turns[:cut] if turn["role"] == "user"][-1:] + turns
        return self._system + turns

    def _cuts(self) -> list[int]:
        """The turns to try to start at, about a third of the window apart.

        The strides count from the conversation's beginning, so a cut stays where it is as turns are added.
        """
        allowed = allowed_cuts(self._turns)
        if not allowed:
            return []
        offsets = [0.0, *accumulate(self._estimated_sizes())]
        total = int(offsets[-1])
        stride = max(self._free // 3, 1)
        # A cut that leaves over three windows' worth is not worth rendering.
        first_stride = max((total - 3 * self._free) // stride, 1)
        cuts = {allowed[-1]}
        for offset in range(first_stride * stride, total, stride):
            index = bisect_left(allowed, float(offset), key=lambda cut: offsets[cut])
            if index < len(allowed):
                cuts.add(allowed[index])
        return sorted(cuts)

    def _estimated_sizes(self) -> list[float]:
        """Each turn's tokens, at the rate per character of the conversation's beginning."""
        beginning = "".join(turn["content"][: self._context] for turn in self._turns)
        sample = beginning[: self._context // 2] or "a"
        sample_tokens = max(self._measure(self._with_only(sample)).length - len(self._skeleton), 1)
        rate = sample_tokens / len(sample)
        lengths = [len(turn["content"]) + len(str(turn.get("tool_calls", ""))) for turn in self._turns]
        return [TEMPLATE_TOKENS_PER_TURN + rate * length for length in lengths]

    def _trim_texts(self, messages: list[Message], measured: Measured) -> list[int]:
        """The last resort: the longest texts lose their middles."""
        trimmable = [
            index for index, each in enumerate(messages) if self._trims_system or each["role"] != "system"
        ]
        room = self._budget if self._trims_system else self._budget - len(self._skeleton)
        for _ in range(MAX_TRIMS):
            longest = max((len(messages[index]["content"]) for index in trimmable), default=0)
            if measured.length <= self._budget or longest <= 2 * len(ELLIPSIS):
                break
            excess = measured.length - self._budget
            end_length = int(longest * END_SHARE * room / (room + excess))
            for index in trimmable:
                messages[index] = without_middle(messages[index], end_length)
            measured = self._measure(messages)
        if measured.length >= self._context:
            raise PromptTooLong(measured.length, self._context)
        return measured.tokens


def without_middle(message: Message, end_length: int) -> Message:
    text = message["content"]
    if len(text) <= 2 * end_length + len(ELLIPSIS):
        return message
    return message | {"content": text[:end_length] + ELLIPSIS + text[len(text) - end_length :]}


def allowed_cuts(turns: list[Message]) -> list[int]:
    """The turns that a conversation may start at: a user's, or an assistant's after the last user's.

    A cut never falls between a tool call and its result.
    """
    last_user = newest_user(turn["role"] for turn in turns) or 0
    cuts = []
    result_needs_call = False
    for index in range(len(turns) - 1, 0, -1):
        role = turns[index]["role"]
        if role in ("tool", "assistant"):
            result_needs_call = role == "tool"
        may_start = role == "user" or (role == "assistant" and index > last_user)
        if may_start and not result_needs_call:
            cuts.append(index)
    return cuts[::-1]
