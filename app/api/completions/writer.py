"""Writes the engine's outputs as a completion, or as its chunks."""

import codecs
import time
import uuid
from collections.abc import Iterator, Sequence

from app.api.completions.structs import Completion, CompletionChoice, CompletionLogprobs, CompletionRequest
from app.api.completions.translate import PreparedCompletion
from app.api.openai.errors import ErrorResponse, error_body
from app.api.openai.usage import timings_of, usage_of
from app.errors import ApiError
from app.http.reply import Writer
from app.serving.registry import Lease
from app.serving.stats import RequestStats
from engine import Logprob, Output


class TextCursor:
    """Follows a choice's bytes, to say at which character each token begins."""

    def __init__(self) -> None:
        self.offset = 0
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")

    def advance(self, spelt: bytes) -> str:
        text = self._utf8.decode(spelt)
        self.offset += len(text)
        return text


class CompletionWriter(Writer):
    def __init__(
        self, body: CompletionRequest, prepared: PreparedCompletion, lease: Lease, stats: RequestStats
    ) -> None:
        self._body = body
        self._given_prompts = prepared.prompts
        self._request = prepared.request
        self._tokenizer = lease.served.model.tokenizer
        self._stats = stats
        # The reply and each of its chunks start with these: id, created and model.
        self._head = (f"cmpl-{uuid.uuid4().hex}", int(time.time()), lease.name)
        self._unfinished = len(prepared.prompts) * prepared.request.choices
        self._cursors: dict[int, TextCursor] = {}  # by choice
        self._prompt_logprobs: dict[int, Sequence[Logprob]] = {}  # by prompt

    def chunks(self, output: Output) -> Iterator[Completion]:
        choice = self._new_choice(output.choice)
        self._extend(choice, output)
        has_logprobs = choice.logprobs and choice.logprobs.tokens
        if choice.text or choice.finish_reason or choice.codes or has_logprobs:
            chunk = Completion(*self._head, [choice])
            if not self._unfinished:
                chunk.timings = timings_of(self._stats)
            yield chunk

    def last_chunks(self) -> Iterator[Completion]:
        options = self._body.stream_options
        if options and options.include_usage:
            yield Completion(*self._head, [], usage_of(self._stats))

    def failure_chunks(self, error: ApiError) -> list[ErrorResponse]:
        return [error_body(error)]

    def whole(self, outputs: list[Output]) -> Completion:
        choices = [self._new_choice(index) for index in range(self._unfinished)]
        for output in outputs:
            self._extend(choices[output.choice], output)
        return Completion(*self._head, choices, usage_of(self._stats), timings_of(self._stats))

    def _new_choice(self, index: int) -> CompletionChoice:
        logprobs = None if self._body.logprobs is None else CompletionLogprobs()
        return CompletionChoice(index, "", logprobs, None)

    def _extend(self, choice: CompletionChoice, output: Output) -> None:
        if output.prompt_logprobs is not None:
            self._prompt_logprobs[choice.index // self._request.choices] = output.prompt_logprobs
        if choice.index not in self._cursors:
            self._begin(choice)
        cursor = self._cursors[choice.index]
        # Evaluation harnesses count entries from the end, so with `echo` even an end token has one.
        logprobs = [output.own_logprob] if self._body.echo and output.own_logprob else output.logprobs
        for logprob in logprobs:
            self._add_entry(choice, logprob.token, logprob, cursor.offset)
            cursor.advance(self._tokenizer.reply_bytes(logprob.token, spoken=()))
        choice.text += output.text
        if output.codes:
            choice.codes = choice.codes or [[] for _ in output.codes]
            for codebook, code in zip(choice.codes, output.codes, strict=True):
                codebook.append(code)
        if output.finish_reason:
            choice.finish_reason = output.finish_reason
            self._unfinished -= 1

    def _begin(self, choice: CompletionChoice) -> None:
        """Echo the prompt, if that was asked for. Offsets count from the prompt's start either way."""
        cursor = self._cursors[choice.index] = TextCursor()
        if not self._body.echo and not choice.logprobs:
            return
        prompt_index = choice.index // self._request.choices
        given, tokens = self._given_prompts[prompt_index], self._request.prompts[prompt_index]
        logprobs = [None, *self._prompt_logprobs.get(prompt_index, ())]
        pieces = list(self._tokenizer.prompt_bytes(tokens))
        has_added_bos = isinstance(given, str) and not given.startswith(self._name(tokens[0]))
        if has_added_bos and tokens[0] in self._tokenizer.special:
            pieces[0] = b""

        text = ""
        for position, token in enumerate(tokens):
            if self._request.scores_prompt:
                self._add_entry(choice, token, logprobs[position], cursor.offset)
            text += cursor.advance(pieces[position])
        if isinstance(given, str):
            text = given
        cursor.offset = len(text)
        if self._body.echo:
            choice.text = text

    def _add_entry(self, choice: CompletionChoice, token: int, logprob: Logprob | None, offset: int) -> None:
        assert choice.logprobs
        choice.logprobs.tokens.append(self._name(token))
        choice.logprobs.text_offset.append(offset)
        choice.logprobs.token_logprobs.append(logprob.value if logprob else None)
        choice.logprobs.top_logprobs.append(self._alternatives(logprob) if logprob else None)

    def _alternatives(self, logprob: Logprob) -> dict[str, float]:
        by_name: dict[str, float] = {}
        # Two tokens may be spelt alike. The likelier comes first, and is the one kept.
        for token, value in [*logprob.top, (logprob.token, logprob.value)]:
            by_name.setdefault(self._name(token), value)
        return by_name

    def _name(self, token: int) -> str:
        spelt = self._tokenizer.token_bytes(token)
        try:
            return spelt.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)
