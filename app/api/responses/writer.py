"""`/v1/responses`: from the engine's outputs to the wire."""

from collections.abc import Callable, Iterable, Iterator
from itertools import count
from typing import Any

from app.api.openai.logprobs import spelt_out
from app.api.openai.structs import new_id
from app.api.responses.item_structs import (
    FunctionCall,
    ItemStatus,
    MessageItem,
    OutputItem,
    OutputText,
    ReasoningItem,
    ReasoningText,
)
from app.api.responses.structs import (
    IncompleteDetails,
    InputTokensDetails,
    OutputTokensDetails,
    Response,
    ResponseError,
    ResponseEvent,
    ResponseUsage,
)
from app.chat.reply import Call, Content, MoreArguments, Reasoning, ReplyReader
from app.errors import ApiError
from app.http.reply import Writer
from app.serving.stats import Tally
from engine import Output, Tokenizer

Events = Iterator[ResponseEvent]


class ResponseWriter(Writer):
    """Builds the response in place. An event refers to it, so encode each before asking for the next."""

    names_events = True

    def __init__(
        self,
        response: Response,
        reader: ReplyReader,
        tokenizer: Tokenizer,
        tally: Tally,
        save: Callable[[], None] | None,
    ) -> None:
        self._response, self._reader, self._save = response, reader, save
        self._tokenizer, self._tally = tokenizer, tally
        self._numbers = count()
        self._open: OutputItem | None = None

    def first_chunks(self) -> Events:
        for name in ("created", "in_progress"):
            yield self._event(name, response=self._response)

    def chunks(self, output: Output) -> Events:
        for part in self._reader.read(output):
            match part, self._open:
                case Call(_, call_id, name), _:
                    yield from self._begin(FunctionCall(new_id("fc"), call_id, name, ""))
                case MoreArguments(_, text), FunctionCall() as call:
                    call.arguments += text
                    yield self._about_item("function_call_arguments.delta", delta=text)
                case Content() | Reasoning(), _:
                    yield from self._write(part)
        if self._reader.finish_reason:
            if not self._response.output:
                yield from self._begin(MessageItem(new_id("msg"), "assistant", []))
            yield from self._end("incomplete" if self._reader.finish_reason == "length" else "completed")

    def last_chunks(self) -> Iterable[ResponseEvent]:
        self._conclude()
        return [self._event(self._response.status, response=self._response)]

    def whole(self, outputs: list[Output]) -> Response:
        for output in outputs:
            for _ in self.chunks(output):
                pass
        self._conclude()
        return self._response

    def failure(self, error: ApiError) -> Events:
        detail = error.body.error
        self._response.status, self._response.error = "failed", ResponseError("server_error", detail.message)
        yield self._event("failed", response=self._response)
        # The SDK raises on `error`, and other clients read the fields beside it.
        yield ResponseEvent(
            "error",
            next(self._numbers),
            code=detail.code,
            message=detail.message,
            param=detail.param,
            error=detail,
        )

    def _conclude(self) -> None:
        """The client hears that the response is over only when it is on the disk."""
        response, usage = self._response, self._tally.usage()
        response.status, response.timings = "completed", self._tally.timings()
        if self._reader.finish_reason == "length":
            response.status, response.incomplete_details = (
                "incomplete",
                IncompleteDetails("max_output_tokens"),
            )
        response.usage = ResponseUsage(
            usage.prompt_tokens,
            usage.completion_tokens,
            usage.total_tokens,
            InputTokensDetails(usage.prompt_tokens_details.cached_tokens),
            OutputTokensDetails(usage.completion_tokens_details.reasoning_tokens),
        )
        if self._save:
            self._save()

    def _write(self, part: Content | Reasoning) -> Events:
        if isinstance(part, Content) and not isinstance(self._open, MessageItem):
            yield from self._begin(MessageItem(new_id("msg"), "assistant", []))
        elif isinstance(part, Reasoning) and not isinstance(self._open, ReasoningItem):
            yield from self._begin(ReasoningItem(new_id("rs"), []))
        assert isinstance(self._open, MessageItem | ReasoningItem)
        written = self._open.content[0]
        written.text += part.text
        if isinstance(part, Content) and isinstance(written, OutputText):
            written.logprobs += (logprobs := spelt_out(part.logprobs, self._tokenizer))
            yield self._about_part("output_text.delta", delta=part.text, logprobs=logprobs)
        else:
            yield self._about_part("reasoning_text.delta", delta=part.text)

    def _begin(self, item: OutputItem) -> Events:
        yield from self._end("completed")
        self._open, item.status = item, "in_progress"
        self._response.output.append(item)
        yield self._event("output_item.added", output_index=len(self._response.output) - 1, item=item)
        if isinstance(item, MessageItem):
            item.content.append(OutputText(""))
        elif isinstance(item, ReasoningItem):
            item.content.append(ReasoningText(""))
        if not isinstance(item, FunctionCall):
            yield self._about_part("content_part.added", part=item.content[0])

    def _end(self, status: ItemStatus) -> Events:
        if not (item := self._open):
            return
        if isinstance(item, FunctionCall):
            yield self._about_item("function_call_arguments.done", name=item.name, arguments=item.arguments)
        else:
            part = item.content[0]
            if isinstance(part, OutputText):
                yield self._about_part("output_text.done", text=part.text, logprobs=part.logprobs)
            else:
                yield self._about_part("reasoning_text.done", text=part.text)
            yield self._about_part("content_part.done", part=part)
        self._open, item.status = None, status
        yield self._event("output_item.done", output_index=len(self._response.output) - 1, item=item)

    def _about_part(self, kind: str, /, **fields: Any) -> ResponseEvent:
        return self._about_item(kind, content_index=0, **fields)

    def _about_item(self, kind: str, /, **fields: Any) -> ResponseEvent:
        output = self._response.output
        return self._event(kind, output_index=len(output) - 1, item_id=output[-1].id, **fields)

    def _event(self, kind: str, /, **fields: Any) -> ResponseEvent:
        return ResponseEvent(f"response.{kind}", next(self._numbers), **fields)
