"""Chooses the chat template: the one asked for, the model's own, or a plain transcript."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from app.errors import StartupError

if TYPE_CHECKING:
    from engine import Model

TEMPLATES = Path(__file__).parent / "templates"


@dataclass(frozen=True)
class ChatFormat:
    template: str = ""
    stops: tuple[str, ...] = ()  # what ends a turn, and what starts another's
    pads_reply: bool = False  # a space parts the reply from the prompt
    reversed_words: bool = False
    tool_template: str | None = None  # some models keep another for requests with tools
    notices: tuple[str, ...] = ()


BUILT_IN = {
    "chatml": ChatFormat(stops=("<|im_end|>", "<|im_start|>")),
    "llama2": ChatFormat(stops=("[INST]",), pads_reply=True),
    "end-of-turn": ChatFormat(stops=("<|endofturn|>", "<|endoftext|>", "<|user|>")),
    "reversed-words": ChatFormat(
        stops=(" Instruction:", "Instruction:"), pads_reply=True, reversed_words=True
    ),
    "transcript": ChatFormat(
        stops=("\n\nUser:", "\nUser:", "\n\nAssistant:", "\nAssistant:"), pads_reply=True
    ),
}
NO_TEMPLATE = "The model has no chat template, so chats are a plain transcript; --chat-template sets one."


def chat_format(asked: str | None, model: "Model") -> ChatFormat:
    if asked:
        return named_format(asked)
    if model.chat_template:
        return ChatFormat(model.chat_template, tool_template=model.tool_template)
    return replace(named_format("transcript"), notices=(NO_TEMPLATE,))


def named_format(name: str) -> ChatFormat:
    path = TEMPLATES / f"{name}.jinja" if name in BUILT_IN else Path(name).expanduser()
    try:
        return replace(BUILT_IN.get(name, ChatFormat()), template=path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError):
        raise StartupError(
            f"The chat template {name[:80]!r} is not a readable UTF-8 file, nor one of {', '.join(BUILT_IN)}."
        ) from None
