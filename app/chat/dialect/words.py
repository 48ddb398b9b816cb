"""Compares what templates write, without ever cutting a marker such as `</think>` in two."""

import re
from itertools import takewhile

MARKER = r"<[^<>\n]+>|\[/?[A-Z_]+\]"
# A marker, the start of a tag that a key or a name interrupts, a run of letters, or any other character.
WORD = re.compile(rf"{MARKER}|<[^<>\n]*|\w+|.", re.DOTALL)


def words(text: str) -> list[str]:
    return WORD.findall(text)


def markers_in(text: str) -> list[str]:
    return re.findall(MARKER, text)


def common_start(one: str, other: str) -> str:
    pairs = takewhile(lambda pair: pair[0] == pair[1], zip(words(one), words(other), strict=False))
    return "".join(word for word, _ in pairs)


def common_end(one: str, other: str) -> str:
    pairs = zip(reversed(words(one)), reversed(words(other)), strict=False)
    return "".join(reversed([word for word, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)]))


def between(text: str, before: str, after: str) -> str:
    return text.partition(before)[2].partition(after)[0]
