"""What the server needs of a tokenizer."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

from engine.errors import UnknownCharacter


class PairFrame(NamedTuple):
    """The markers around and between the two texts that a cross-encoder reads."""

    start: Sequence[int] = ()
    middle: Sequence[int] = ()
    end: Sequence[int] = ()
    second_segment: int | None = None  # how far after the first text the token type changes, if it does


class Tokenizer(ABC):
    size: int  # one more than the highest id
    unused_token_ids: list[int]  # unused ids below `size`
    added: Mapping[str, int]  # tokens that are matched whole, before the rest of a text is split
    special: frozenset[int]  # control tokens, which have no text in a reply
    start: list[int]  # what precedes a text that no template has framed: a BOS, or nothing
    end: Sequence[int] = ()  # what follows the text that an embedder reads, such as [SEP]
    pair_frame = PairFrame()
    pads_start: bool = False  # encoding puts a space before a text, as SentencePiece does

    @abstractmethod
    def encode(self, text: str) -> list[int]:
        """Tokenise a text in which markers stand for their tokens. Adds no BOS."""

    @abstractmethod
    def encode_plain(self, text: str) -> list[int]:
        """Tokenise a text in which markers are only text."""

    def encoder_without(self, markers: Collection[str]) -> Callable[[str], list[int]]:
        """Like `encode_plain`, but an added token that is neither special nor one of these stays a token."""
        return self.encode_plain

    @abstractmethod
    def token_bytes(self, token: int) -> bytes:
        """What a token spells, which may be part of a UTF-8 character."""

    def without_added_from(self, size: int) -> "Tokenizer":
        """A tokenizer to which the added tokens with ids from `size` on are plain text."""
        return self

    def reply_bytes(self, token: int, visible_special_tokens: Collection[int]) -> bytes:
        """What a token adds to a reply. A special token adds nothing, unless it is a visible one."""
        if token in self.special and token not in visible_special_tokens:
            return b""
        return self.token_bytes(token)

    def prompt_bytes(self, tokens: Sequence[int]) -> Iterator[bytes]:
        """What each of a prompt's tokens spells, without the space that encoding put before the text."""
        at_start = True
        for token in tokens:
            spelt = self.token_bytes(token)
            yield spelt.removeprefix(b" ") if at_start and self.pads_start else spelt
            at_start = token in self.start

    def encode_continuation(self, text: str) -> list[int] | None:
        """Tokenise plain text that follows other text. None if no such tokens spell it exactly."""
        # A line break goes in front to take the added space. Those two are at most two tokens.
        lead = "\n" if self.pads_start else ""
        try:
            ids = self.encode_plain(lead + text)
        except UnknownCharacter:
            return None
        for lead_tokens in range(3):
            if b"".join(map(self.token_bytes, ids[lead_tokens:])) == text.encode():
                return ids[lead_tokens:]
        return None


def any_of(texts: Iterable[str]) -> str:
    """A regular expression that matches the longest of these texts."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=True))) or "(?!)"
