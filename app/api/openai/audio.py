"""Audio codes in replies. They are Rushlight's addition to OpenAI's protocols."""

from collections.abc import Iterable, Sequence
from itertools import groupby

from msgspec import Struct

from app.chat.reply import AudioFrame, Content, Part

Codes = list[list[int]]  # a list for each codebook


class TextPart(Struct, tag="text"):
    text: str


class CodesPart(Struct, tag="codes"):
    codes: Codes


def by_codebook(frames: Iterable[Sequence[int]]) -> Codes:
    return [list(codebook) for codebook in zip(*frames, strict=True)]


def interleaved(parts: list[Part]) -> list[TextPart | CodesPart]:
    """A choice's text and audio in their order, with neighbours of one kind merged."""
    merged: list[TextPart | CodesPart] = []
    for kind, run in groupby((part for part in parts if isinstance(part, Content | AudioFrame)), key=type):
        if kind is Content:
            merged.append(TextPart("".join(part.text for part in run if isinstance(part, Content))))
        else:
            merged.append(CodesPart(by_codebook(part.codes for part in run if isinstance(part, AudioFrame))))
    return merged
