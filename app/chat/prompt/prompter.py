"""Renders a conversation and tokenises it."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from app.chat.prompt.calls import RESULT, own_forms, own_syntax, taught
from app.chat.prompt.formats import ChatFormat
from app.chat.prompt.markers import Markers
from app.chat.prompt.template import Message, Refused, Template
from app.chat.prompt.turns import fit_turns
from app.chat.tools.syntax import HERMES
from app.chat.tools.toolbox import Toolbox
from app.errors import ApiError
from engine import THINK_CLOSE, THINK_OPEN, Model, PromptTooLong

# Marks where a continued message ends. Like the guard, no request can hold it.
CUT = "\udc01"
# Longer texts are counted in slices first, so that a huge one is refused without reading it all.
SLICE = 1 << 16
LONG_TOKEN = 8  # characters; no ordinary text averages more
NO_TOOLS = Toolbox()


class Prompter:
    def __init__(self, model: Model, chat_format: ChatFormat, system_prompt: str | None) -> None:
        self.format = chat_format
        self.pads_reply = chat_format.pads_reply or model.tokenizer.pads_start
        self._template = Template(chat_format.template, model.named_tokens)
        for_tools = chat_format.tool_template
        self._tool_template = Template(for_tools, model.named_tokens) if for_tools else self._template
        syntax = own_syntax(self._tool_template)
        self.syntax, self.knows_tools = syntax or HERMES, syntax is not None
        self.thinks = THINK_OPEN in model.tokenizer.added or "think>" in chat_format.template
        ours = [
            self._template.source,
            self._tool_template.source,
            *self.syntax.markers,
            RESULT,
            THINK_OPEN,
            THINK_CLOSE,
        ]
        self._markers = Markers(model.tokenizer, " ".join(ours))
        self._bos = model.named_tokens.get("bos_token", "")
        self._tokenizer, self._context = model.tokenizer, model.context
        self._system_prompt = system_prompt

    def prompt(
        self,
        messages: list[Message],
        variables: Mapping[str, Any] | None = None,
        continues: bool = False,
        toolbox: Toolbox = NO_TOOLS,
    ) -> list[int]:
        if continues and (messages[-1]["role"] != "assistant" or "tool_calls" in messages[-1]):
            message = "To be continued, the last message must be the assistant's text."
            raise ApiError(message, param="continue_final_message")
        if self._system_prompt is not None and all(message["role"] != "system" for message in messages):
            messages = [{"role": "system", "content": self._system_prompt}, *messages]
        if self.thinks:
            messages = [*map(with_thinking_apart, messages[:-1]), messages[-1]]
        given = [messages, dict(variables or {}), [tool.described() for tool in toolbox.tools]]
        self._refuse_if_huge(" ".join(texts_in(given)))
        messages, guarded, tools = self._markers.guard(given)
        try:
            if self.knows_tools and (tools or self._tool_template is self._template):
                with_tools = {**guarded, "tools": tools or None}
                text = render(self._tool_template, own_forms(messages, self.syntax), with_tools, continues)
            else:
                plain = taught(messages, tools, toolbox.required)
                text = render(self._template, [plain], guarded, continues)
        except Refused as error:
            raise ApiError(
                f"The model's chat template refuses the messages: {error}", param="messages"
            ) from None
        if not (ids := self._markers.encode(text)):
            raise ApiError("The messages make an empty prompt. Add some text.", param="messages")
        return ids

    def raw(self, text: str, any_length: bool) -> list[int]:
        """A prompt that its sender has framed, so markers count. It gets a BOS if the model wants one."""
        if not any_length:
            self._refuse_if_huge(text)
        ids, start = self._tokenizer.encode(text or self._bos), self._tokenizer.start
        return ids if ids[: len(start)] == start else start + ids

    def prediction(self, text: str) -> list[int]:
        """As much of a predicted reply as could fit the window."""
        return (
            self._tokenizer.encode_plain(text[: LONG_TOKEN * self._context])[: self._context] if text else []
        )

    def _refuse_if_huge(self, text: str) -> None:
        tokens = 0
        for end in range(SLICE, len(text), SLICE):
            tokens += len(self._markers.encode(text[end - SLICE : end]))
            if tokens > 2 * self._context:
                raise PromptTooLong(tokens * len(text) // end, self._context)


def render(
    template: Template, variants: Iterable[list[Message]], variables: Mapping[str, Any], continues: bool
) -> str:
    messages = fit_turns(variants, lambda form: template.render(form, variables, not continues))
    if not continues:
        return template.render(messages, variables, opens_reply=True)
    # The space after the mark shows whether the template trims the end of a message.
    marked = messages[-1] | {"content": f"{messages[-1]['content']}{CUT} "}
    text, _, rest = template.render([*messages[:-1], marked], variables, False).partition(CUT)
    return text if rest.startswith(" ") else text.rstrip()


def texts_in(value: Any) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)
    else:
        yield str(value)


def with_thinking_apart(message: Message) -> Message:
    """Some clients send thinking back within the content, where the template could no longer find it."""
    thought, closed, answer = message["content"].lstrip().partition(THINK_CLOSE)
    if message["role"] != "assistant" or not closed or not thought.startswith(THINK_OPEN):
        return message
    return message | {
        "content": answer.lstrip(),
        "reasoning_content": thought.removeprefix(THINK_OPEN).strip(),
    }
