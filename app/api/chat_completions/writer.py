"""`POST /v1/chat/completions`: from the engine's outputs to the wire."""

import time
import uuid
from collections.abc import Iterator, Sequence
from itertools import groupby

from app.api.chat_completions.structs import (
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
)
from app.api.chat_completions.tool_structs import Function, FunctionDelta, ToolCall, ToolCallDelta
from app.api.openai.logprobs import spelt_out
from app.chat.processor import Work
from app.chat.reply import Call, Content, Frame, MoreArguments, Part, Reasoning
from app.http.reply import Writer
from app.serving.stats import Tally
from engine import Logprob, Model, Output


class ChatWriter(Writer):
    def __init__(self, request: ChatRequest, work: Work, name: str, model: Model, tally: Tally) -> None:
        self._request, self._model, self._tally = request, model, tally
        self._head = (f"chatcmpl-{uuid.uuid4().hex}", int(time.time()), name)
        self._readers = work.readers
        self._opened: set[int] = set()

    def chunks(self, output: Output) -> Iterator[ChatChunk]:
        index, reader = output.choice, self._readers[output.choice]
        if index not in self._opened:
            self._opened.add(index)
            yield ChatChunk(*self._head, [ChunkChoice(index, Delta(role="assistant", content=""))])
        for part in reader.read(output):
            logprobs = self._logprobs(part.logprobs) if isinstance(part, Content) else None
            yield ChatChunk(*self._head, [ChunkChoice(index, delta_of(part), logprobs)])
        if reader.finish_reason:
            chunk = ChatChunk(*self._head, [ChunkChoice(index, Delta(), None, reader.finish_reason)])
            if all(each.finish_reason for each in self._readers):
                chunk.timings = self._tally.timings()
            yield chunk

    def last_chunks(self) -> list[ChatChunk]:
        options = self._request.stream_options
        return [ChatChunk(*self._head, [], self._tally.usage())] if options and options.include_usage else []

    def whole(self, outputs: list[Output]) -> ChatCompletion:
        by_choice: list[list[Part]] = [[] for _ in self._readers]
        for output in outputs:
            by_choice[output.choice] += self._readers[output.choice].read(output)
        choices = []
        for index, parts in enumerate(by_choice):
            message = message_of(parts)
            if self._model.codes:
                message.parts = in_order(parts)
            logprobs = [each for part in parts if isinstance(part, Content) for each in part.logprobs]
            choices.append(
                Choice(index, message, self._logprobs(logprobs), self._readers[index].finish_reason or "stop")
            )
        return ChatCompletion(*self._head, choices, self._tally.usage(), self._tally.timings())

    def _logprobs(self, logprobs: Sequence[Logprob]) -> Logprobs | None:
        return Logprobs(spelt_out(logprobs, self._model.tokenizer)) if self._request.logprobs else None


def delta_of(part: Part) -> Delta:
    match part:
        case Content(text):
            return Delta(content=text)
        case Reasoning(text):
            return Delta(reasoning_content=text)
        case Frame(codes):
            return Delta(codes=[[code] for code in codes])
        case Call(number, call_id, name):
            first = ToolCallDelta(index=number, id=call_id, type="function", function=FunctionDelta(name))
            return Delta(tool_calls=[first])
        case MoreArguments(number, text):
            return Delta(tool_calls=[ToolCallDelta(index=number, function=FunctionDelta(arguments=text))])


def message_of(parts: list[Part]) -> ReplyMessage:
    message = ReplyMessage("".join(part.text for part in parts if isinstance(part, Content)))
    if reasoning := "".join(part.text for part in parts if isinstance(part, Reasoning)):
        message.reasoning_content = reasoning
    calls: list[ToolCall] = []
    for part in parts:
        if isinstance(part, Call):
            calls.append(ToolCall(part.id, Function(part.name, "")))
        elif isinstance(part, MoreArguments):
            calls[part.number].function.arguments += part.text
    if calls:
        message.content, message.tool_calls = message.content or None, calls
    return message


def in_order(parts: list[Part]) -> list[TextPart | CodesPart]:
    """A choice's text and codes, with neighbours of one kind merged."""
    pieces = [part[0] for part in parts if isinstance(part, Content | Frame)]
    return [
        TextPart("".join(map(str, run))) if is_text else CodesPart(list(map(list, zip(*run, strict=True))))
        for is_text, run in groupby(pieces, key=lambda piece: isinstance(piece, str))
    ]
