"""Gathers what ends a reply, from the settings and from all of a model's files."""

from typing import NamedTuple

from engine.errors import LoadError, UnknownCharacter
from engine.loading.checkpoint import Conventions
from engine.options import EngineOptions
from engine.text.tokenizer import Tokenizer


class Endings(NamedTuple):
    tokens: frozenset[int]
    stops: tuple[str, ...]  # markers that have no token of their own, and so must be matched as text


def find_endings(
    options: EngineOptions, tokenizer: Tokenizer, conventions: Conventions, bos_ends_reply: bool
) -> Endings:
    tokens = set(conventions.end_tokens)
    if bos_ends_reply:
        tokens.update(tokenizer.start)
    eos = tokens_of(conventions.named_tokens.get("eos_token", ""), tokenizer)
    if len(eos) == 1:
        tokens.update(eos)

    stops = []
    for given in map(str, options.end_token):
        ids = [checked_id(given, tokenizer)] if given.isdecimal() else tokens_of(given, tokenizer)
        if len(ids) == 1:
            tokens.update(ids)
        elif ids:
            stops.append(given)
    return Endings(frozenset(tokens), tuple(stops))


def tokens_of(marker: str, tokenizer: Tokenizer) -> list[int]:
    """Empty if the model cannot write the marker at all."""
    if marker in tokenizer.added:
        return [tokenizer.added[marker]]
    try:
        return tokenizer.encode(marker)
    except UnknownCharacter:
        return []


def checked_id(given: str, tokenizer: Tokenizer) -> int:
    if int(given) >= tokenizer.size:
        raise LoadError(f"--end-token {given} is beyond the tokenizer's last token, {tokenizer.size - 1}.")
    return int(given)
