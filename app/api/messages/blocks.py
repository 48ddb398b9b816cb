"""Lays a reply's parts out as content blocks, each of which closes before the next opens."""

import json
from collections.abc import Iterator
from typing import Any, cast

import msgspec

from app.api.messages.reply_structs import (
    Block,
    BlockDelta,
    BlockEvent,
    ContentBlockDelta,
    ContentBlockStart,
    ContentBlockStop,
    InputJsonDelta,
    SignatureDelta,
    TextBlock,
    TextBlockDelta,
    ThinkingBlock,
    ThinkingBlockDelta,
    ToolUseBlock,
)
from app.api.messages.signature import signature_for
from app.chat.reply import Call, Content, MoreArguments, Part, Reasoning


class BlockStream:
    def __init__(self, hides_thinking: bool) -> None:
        self._hides_thinking = hides_thinking
        self._hidden: list[str] = []
        self._open: Block | None = None
        self._index = -1

    def events(self, part: Part) -> Iterator[BlockEvent]:
        match part:
            case Reasoning(text):
                if not isinstance(self._open, ThinkingBlock):
                    yield from self._begin(ThinkingBlock("", ""))
                if self._hides_thinking:
                    self._hidden.append(text)
                else:
                    yield self._delta(ThinkingBlockDelta(text))
            case Content(text):
                if not isinstance(self._open, TextBlock):
                    yield from self._begin(TextBlock(""))
                yield self._delta(TextBlockDelta(text))
            case Call():
                yield from self._begin(ToolUseBlock(part.id, part.name, {}))
            case MoreArguments():
                yield self._delta(InputJsonDelta(part.text))

    def close(self) -> Iterator[BlockEvent]:
        if isinstance(self._open, ThinkingBlock):
            yield self._delta(SignatureDelta(signature_for("".join(self._hidden))))
            self._hidden = []
        if self._open:
            yield ContentBlockStop(self._index)
        self._open = None

    def _begin(self, block: Block) -> Iterator[BlockEvent]:
        yield from self.close()
        self._open = block
        self._index += 1
        yield ContentBlockStart(self._index, block)

    def _delta(self, delta: BlockDelta) -> ContentBlockDelta:
        return ContentBlockDelta(self._index, delta)


class BlockList:
    """Adds up a stream's events, so that an unstreamed reply cannot differ from a streamed one."""

    def __init__(self) -> None:
        self._blocks: list[Block] = []
        self._pieces: list[list[str]] = []  # of each block's text, thinking or input
        self._signatures: dict[int, str] = {}

    def add(self, event: BlockEvent) -> None:
        match event:
            case ContentBlockStart(_, block):
                self._blocks.append(block)
                self._pieces.append([])
            case ContentBlockDelta(index, SignatureDelta(signature)):
                self._signatures[index] = signature
            case ContentBlockDelta(index, TextBlockDelta(text) | ThinkingBlockDelta(text)):
                self._pieces[index].append(text)
            case ContentBlockDelta(index, InputJsonDelta(text)):
                self._pieces[index].append(text)

    def whole(self, is_cut_short: bool) -> list[Block]:
        for index, block in enumerate(self._blocks):
            text = "".join(self._pieces[index])
            match block:
                case TextBlock():
                    block.text = text
                case ThinkingBlock():
                    block.thinking = text
                    block.signature = self._signatures[index]
                case ToolUseBlock():
                    block.input = input_of(text, is_cut_short)
        return self._blocks


def input_of(arguments: str, is_cut_short: bool) -> dict[str, Any]:
    """A call that was cut short has an empty input, so that no client runs it with half of a value."""
    try:
        json.loads(arguments)
    except ValueError:
        if is_cut_short:
            return {}
        raise
    # The model's own text is sent, since a round trip through floats could change its numbers.
    return cast(dict[str, Any], msgspec.Raw(arguments))
