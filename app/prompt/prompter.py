"""Renders a conversation and tokenises it."""

from collections.abc import Mapping
from typing import Any

from app.errors import ApiError
from app.prompt.formats import ChatFormat
from app.prompt.markers import Markers
from app.prompt.template import Message, Refused, Template
from app.prompt.turns import fit_turns
from engine import Model, PromptTooLong

# Marks where a continued message ends. Like the guard, no request can hold it.
CUT = "\udc01"
# Longer texts are counted in slices first, so that a huge one is refused without reading it all.
SLICE = 1 << 17
LONG_TOKEN = 8  # characters; no ordinary text averages more


class Prompter:
    def __init__(self, model: Model, chat_format: ChatFormat, system_prompt: str | None) -> None:
        self.format = chat_format
        self.pads_reply = chat_format.pads_reply or model.tokenizer.pads_start
        self._template = Template(chat_format.template, model.named_tokens)
        self._markers = Markers(model.tokenizer, chat_format.template)
        self._bos = model.named_tokens.get("bos_token", "")
        self._tokenizer, self._context = model.tokenizer, model.context
        self._system_prompt = system_prompt

    def prompt(
        self, messages: list[Message], variables: Mapping[str, Any] | None = None, continues: bool = False
    ) -> list[int]:
        if continues and messages[-1]["role"] != "assistant":
            message = "To be continued, the last message must be the assistant's."
            raise ApiError(message, param="continue_final_message")
        if self._system_prompt is not None and all(message["role"] != "system" for message in messages):
            messages = [{"role": "system", "content": self._system_prompt}, *messages]
        try:
            text = self._render(
                self._markers.guard(messages), self._markers.guard(variables or {}), continues
            )
        except Refused as error:
            raise ApiError(
                f"The model's chat template refuses the messages: {error}", param="messages"
            ) from None
        self._refuse_if_huge(text)
        if not (ids := self._markers.encode(text)):
            raise ApiError("The messages make an empty prompt. Add some text.", param="messages")
        return ids

    def raw(self, text: str) -> list[int]:
        """A prompt that its sender has framed, so markers count. It gets a BOS if the model wants one."""
        self._refuse_if_huge(text)
        ids, start = self._tokenizer.encode(text or self._bos), self._tokenizer.start
        return ids if ids[: len(start)] == start else start + ids

    def prediction(self, text: str) -> list[int]:
        """As much of a predicted reply as could fit the window."""
        return (
            self._tokenizer.encode_plain(text[: LONG_TOKEN * self._context])[: self._context] if text else []
        )

    def _render(self, messages: list[Message], variables: Mapping[str, Any], continues: bool) -> str:
        messages = fit_turns(messages, lambda form: self._template.render(form, variables, not continues))
        if not continues:
            return self._template.render(messages, variables, opens_reply=True)
        # The space after the mark shows whether the template trims the end of a message.
        marked = messages[-1] | {"content": f"{messages[-1]['content']}{CUT} "}
        text, _, rest = self._template.render([*messages[:-1], marked], variables, False).partition(CUT)
        return text if rest.startswith(" ") else text.rstrip()

    def _refuse_if_huge(self, text: str) -> None:
        tokens = 0
        for end in range(SLICE, len(text), SLICE):
            tokens += len(self._markers.encode(text[end - SLICE : end]))
            if tokens > 2 * self._context:
                raise PromptTooLong(tokens * len(text) // end, self._context)
