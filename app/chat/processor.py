"""Turns a conversation, with its tools, schema and reasoning, into a request for the engine."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from msgspec.structs import replace

from app.api.openai.structs import Effort
from app.chat.prompt.calls import INVENTED_RESULTS
from app.chat.prompt.prompter import Prompter
from app.chat.prompt.template import Message
from app.chat.prompt.truncation import Truncation
from app.chat.reply import ReplyReader
from app.chat.tools.grammars import Demands, Grammars
from app.chat.tools.parser import CallParser
from app.chat.tools.schemas import Schema
from app.chat.tools.toolbox import Toolbox
from app.errors import ApiError
from engine import THINK_CLOSE, THINK_OPEN, GrammarCompiler, Model, Request, Sampling, Thinking

# Tokens of thinking, after which the block is closed for the model.
BUDGETS: dict[Effort | None, int] = {"none": 0, "minimal": 64, "low": 512, "medium": 2048, "high": 8192}


@dataclass(frozen=True, kw_only=True)
class Question:
    """What a request asks, in no endpoint's words."""

    messages: list[Message]
    sampling: Sampling
    toolbox: Toolbox = field(default_factory=Toolbox)
    schema: Schema | None = None
    schema_param: str = "response_format"
    effort: Effort | None = None
    variables: Mapping[str, Any] = field(default_factory=dict)  # for the template
    continues: bool = False
    choices: int = 1
    top_logprobs: int | None = None
    prediction: str = ""
    cache_salt: str = ""
    truncates: bool = False


@dataclass(frozen=True)
class Work:
    request: Request
    readers: list[ReplyReader]  # one for each choice
    dropped_tokens: int | None  # None unless it may be truncated


class Dialogue:
    def __init__(self, model: Model, prompter: Prompter) -> None:
        self._prompter, self._tokenizer, self._context = prompter, model.tokenizer, model.context
        added, markers = model.tokenizer.added, (THINK_OPEN, THINK_CLOSE, *prompter.syntax.markers)
        self._spoken = frozenset(added[marker] for marker in markers if marker in added)
        compiler = GrammarCompiler(model.tokenizer, model.size, self._spoken)
        self._grammars = Grammars(compiler, prompter.syntax, prompter.pads_reply)
        self._closing = compiler.tokens_for(THINK_CLOSE)

    def work_for(self, question: Question) -> Work:
        toolbox, bound = question.toolbox, question.toolbox.required or question.schema is not None
        if question.continues and bound:
            message = "A continued message cannot be held to a schema or a required tool. Leave one out."
            raise ApiError(message, param="continue_final_message")
        sampling = question.sampling
        if toolbox.tools and not self._prompter.knows_tools:
            # Where only a call may follow a call, a model that was never trained to end its turn does not.
            # Left free, it often drops the markers, of which it has only been told.
            toolbox = replace(toolbox, parallel=toolbox.parallel and not bound, bare=not bound)
            sampling = sampling if bound else replace(sampling, stop=(*sampling.stop, *INVENTED_RESULTS))
        variables = {"enable_thinking": question.effort != "none"} if question.effort else {}
        variables |= question.variables
        budget = 0 if variables.get("enable_thinking") is False else BUDGETS.get(question.effort) or None

        encode = partial(
            self._prompter.prompt, variables=variables, continues=question.continues, toolbox=toolbox
        )
        prompt, dropped, keeps = (
            Truncation(question.messages, encode, self._context, sampling.max_tokens).fit()
            if question.truncates
            else (encode(question.messages), None, None)
        )
        block = self._thinking_block(question, prompt, budget)
        request = Request(
            prompts=[prompt],
            sampling=sampling,
            choices=question.choices,
            top_logprobs=question.top_logprobs,
            drops_space=self._prompter.pads_reply and not question.continues,
            prediction=self._prompter.prediction(question.prediction),
            spoken=self._spoken,
            cache_salt=question.cache_salt,
            keeps=keeps,
            thinking=None
            if question.continues and block != "open"
            else Thinking(block == "open", budget, self._closing),
            grammar=self._grammars.grammar(Demands(toolbox, question.schema, question.schema_param, block)),
        )
        names = [tool.name for tool in toolbox.tools]
        new_parser = partial(CallParser, self._prompter.syntax, names, toolbox.bare)
        parsers = [new_parser() if names else None for _ in range(question.choices)]
        return Work(request, [ReplyReader(parser, toolbox.required, bound) for parser in parsers], dropped)

    def _thinking_block(
        self, question: Question, prompt: list[int], budget: int | None
    ) -> Literal["none", "may_open", "open"]:
        if question.continues:
            begun = question.messages[-1]["content"].lstrip()
            return "open" if begun.startswith(THINK_OPEN) and THINK_CLOSE not in begun else "none"
        ending = b"".join(map(self._tokenizer.token_bytes, prompt[-16:])).decode(errors="replace").rstrip()
        if ending.endswith(THINK_OPEN):
            return "open"
        return (
            "may_open"
            if self._prompter.thinks and budget != 0 and not ending.endswith(THINK_CLOSE)
            else "none"
        )
