"""`POST /v1/chat/completions`: from the engine's outputs to the wire."""

import time
import uuid
from collections.abc import Iterator, Sequence
from itertools import groupby

from msgspec import UNSET

from app.tally import Tally
from app.wire.chat import (
    ChatChunk,
    ChatCompletion,
    ChatRequest,
    Choice,
    ChunkChoice,
    CodesPart,
    Delta,
    Logprobs,
    ReplyMessage,
    TextPart,
    TokenLogprob,
    TopLogprob,
)
from engine import Logprob, Model, Output


class ChatWriter:
    def __init__(self, request: ChatRequest, name: str, model: Model, tally: Tally) -> None:
        self._request, self._model, self._tally = request, model, tally
        self._head = (f"chatcmpl-{uuid.uuid4().hex}", int(time.time()), name)
        self._opened: set[int] = set()
        self._unfinished = request.n or 1

    def chunks(self, output: Output) -> Iterator[ChatChunk]:
        index = output.choice
        if index not in self._opened:
            self._opened.add(index)
            yield ChatChunk(*self._head, [ChunkChoice(index, Delta(role="assistant", content=""))])
        if output.text:
            delta = Delta(content=output.text)
            yield ChatChunk(*self._head, [ChunkChoice(index, delta, self._logprobs(output.logprobs))])
        if output.codes:
            yield ChatChunk(*self._head, [ChunkChoice(index, Delta(codes=[[code] for code in output.codes]))])
        if output.finish_reason:
            self._unfinished -= 1
            chunk = ChatChunk(*self._head, [ChunkChoice(index, Delta(), None, output.finish_reason)])
            if not self._unfinished:
                chunk.timings = self._tally.timings()
            yield chunk

    def last_chunks(self) -> Iterator[ChatChunk]:
        if self._request.stream_options and self._request.stream_options.include_usage:
            yield ChatChunk(*self._head, [], self._tally.usage())

    def whole(self, outputs: list[Output]) -> ChatCompletion:
        by_choice: list[list[Output]] = [[] for _ in range(self._request.n or 1)]
        for output in outputs:
            by_choice[output.choice].append(output)
        choices = [
            Choice(
                index,
                ReplyMessage(
                    "".join(output.text for output in own), parts=parts(own) if self._model.codes else UNSET
                ),
                self._logprobs([logprob for output in own for logprob in output.logprobs]),
                own[-1].finish_reason or "stop",
            )
            for index, own in enumerate(by_choice)
        ]
        return ChatCompletion(*self._head, choices, self._tally.usage(), self._tally.timings())

    def _logprobs(self, logprobs: Sequence[Logprob]) -> Logprobs | None:
        if not self._request.logprobs:
            return None
        return Logprobs(
            [
                TokenLogprob(
                    *self._spell(each.token, each.value), [TopLogprob(*self._spell(*t)) for t in each.top]
                )
                for each in logprobs
            ]
        )

    def _spell(self, token: int, logprob: float) -> tuple[str, float, list[int]]:
        spelt = self._model.tokenizer.token_bytes(token)
        return spelt.decode(errors="backslashreplace"), logprob, list(spelt)


def parts(outputs: list[Output]) -> list[TextPart | CodesPart]:
    """A choice's text and codes in order, with neighbours of one kind merged."""
    pieces = [piece for output in outputs for piece in (output.text, output.codes) if piece]
    return [
        TextPart("".join(map(str, run))) if is_text else CodesPart(list(map(list, zip(*run, strict=True))))
        for is_text, run in groupby(pieces, key=lambda piece: isinstance(piece, str))
    ]
