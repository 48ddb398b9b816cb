"""`POST /v1/completions`: from the engine's outputs to the wire."""

import codecs
import time
import uuid
from collections.abc import Iterator, Sequence

from app.api.completions.structs import Completion, CompletionChoice, CompletionLogprobs, CompletionRequest
from app.http.reply import Writer
from app.serving.stats import Tally
from engine import Logprob, Output, Request, Tokenizer


class Speller:
    """Follows one choice's tokens, to say where each begins in its text."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._characters = codecs.getincrementaldecoder("utf-8")("replace")
        self.offset = 0

    def spell(self, token: int, drops_space: bool = False) -> str:
        spelt = self._tokenizer.token_bytes(token)
        text = self._characters.decode(spelt.removeprefix(b" ") if drops_space else spelt)
        self.offset += len(text)
        return text


class CompletionWriter(Writer):
    def __init__(
        self,
        body: CompletionRequest,
        prompts: Sequence[str | list[int]],
        work: Request,
        model: str,
        tokenizer: Tokenizer,
        tally: Tally,
    ) -> None:
        self._body, self._prompts, self._work = body, prompts, work
        self._tokenizer, self._tally = tokenizer, tally
        self._head = (f"cmpl-{uuid.uuid4().hex}", int(time.time()), model)
        self._unfinished = len(prompts) * work.choices
        self._spellers: dict[int, Speller] = {}
        self._scores: dict[int, Sequence[Logprob]] = {}

    def chunks(self, output: Output) -> Iterator[Completion]:
        choice = self._new_choice(output.choice)
        self._extend(choice, output)
        if (
            choice.text
            or choice.finish_reason
            or choice.codes
            or (choice.logprobs and choice.logprobs.tokens)
        ):
            chunk = Completion(*self._head, [choice])
            if not self._unfinished:
                chunk.timings = self._tally.timings()
            yield chunk

    def last_chunks(self) -> list[Completion]:
        options = self._body.stream_options
        return [Completion(*self._head, [], self._tally.usage())] if options and options.include_usage else []

    def whole(self, outputs: list[Output]) -> Completion:
        choices = [self._new_choice(index) for index in range(self._unfinished)]
        for output in outputs:
            self._extend(choices[output.choice], output)
        return Completion(*self._head, choices, self._tally.usage(), self._tally.timings())

    def _new_choice(self, index: int) -> CompletionChoice:
        return CompletionChoice(
            index, "", None if self._body.logprobs is None else CompletionLogprobs(), None
        )

    def _extend(self, choice: CompletionChoice, output: Output) -> None:
        if output.prompt_logprobs is not None:
            self._scores[choice.index // self._work.choices] = output.prompt_logprobs
        if choice.index not in self._spellers:
            self._begin(choice)
        speller = self._spellers[choice.index]
        # Scorers count entries from the end, so with `echo` even an end token has one.
        for logprob in filter(None, [output.own_logprob] if self._body.echo else output.logprobs):
            self._add_entry(choice, logprob.token, logprob, speller.offset)
            if logprob.token not in self._tokenizer.special:
                speller.spell(logprob.token)
        choice.text += output.text
        if output.codes:
            choice.codes = choice.codes or [[] for _ in output.codes]
            for book, code in zip(choice.codes, output.codes, strict=True):
                book.append(code)
        if output.finish_reason:
            choice.finish_reason = output.finish_reason
            self._unfinished -= 1

    def _begin(self, choice: CompletionChoice) -> None:
        """Offsets count from the start of the prompt, echoed or not."""
        number, speller = choice.index // self._work.choices, Speller(self._tokenizer)
        given, tokens = self._prompts[number], self._work.prompts[number]
        self._spellers[choice.index] = speller
        scores = [None, *self._scores.get(number, ())]
        text, at_start = "", True
        for at, token in enumerate(tokens if self._body.echo or choice.logprobs else ()):
            if self._work.scores_prompt:
                self._add_entry(choice, token, scores[at], speller.offset)
            is_added = isinstance(given, str) and not at and not given.startswith(self._name(token))
            if not (is_added and token in self._tokenizer.special):
                text += speller.spell(token, drops_space=at_start and self._tokenizer.pads_start)
            at_start = token in self._tokenizer.start
        text = given if isinstance(given, str) else text
        speller.offset = len(text)
        choice.text = text if self._body.echo else ""

    def _add_entry(self, choice: CompletionChoice, token: int, logprob: Logprob | None, offset: int) -> None:
        assert choice.logprobs
        choice.logprobs.tokens.append(self._name(token))
        choice.logprobs.text_offset.append(offset)
        choice.logprobs.token_logprobs.append(logprob.value if logprob else None)
        top: dict[str, float] = {}
        # Two tokens may be spelt alike; the likelier comes first, and stays.
        for other, value in [*logprob.top, (token, logprob.value)] if logprob else ():
            top.setdefault(self._name(other), value)
        choice.logprobs.top_logprobs.append(top or None)

    def _name(self, token: int) -> str:
        spelt = self._tokenizer.token_bytes(token)
        try:
            return spelt.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelt)
