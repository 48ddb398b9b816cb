"""What the server needs of a tokenizer."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping


class Tokenizer(ABC):
    size: int  # one more than the highest id
    gaps: list[int]  # ids below `size` that stand for nothing
    added: Mapping[str, int]  # tokens that are matched whole, before the rest of a text is split
    special: frozenset[int]  # control tokens, which have no text in a reply
    pads_start: bool  # whether it puts a space before a text, which decoding then takes off
    start: list[int]  # what comes before a text that no template has framed: a BOS, or nothing

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Tokenise a text in which markers stand for their tokens. Adds no BOS."""

    @abstractmethod
    def encode_plain(self, text: str) -> list[int]:
        """Tokenise a text in which markers are only text."""

    @abstractmethod
    def token_bytes(self, token: int) -> bytes:
        """What a token spells, which may be part of a character."""


def any_of(texts: Iterable[str]) -> str:
    """A pattern that matches the longest of these."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
