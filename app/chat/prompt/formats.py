"""Chooses the chat template: the one asked for, the model's own, or a plain transcript."""

from dataclasses import dataclass, replace
from pathlib import Path

from app.errors import StartupError
from engine import Model

TEMPLATES = Path(__file__).parent / "templates"


@dataclass(frozen=True)
class ChatFormat:
    template: str = ""
    stops: tuple[str, ...] = ()  # what ends a turn, and what starts another's
    drops_space: bool = False  # the model writes a space between the prompt and its reply
    reversed_words: bool = False
    tool_template: str | None = None  # some models keep another for requests with tools
    notices: tuple[str, ...] = ()


BUILT_IN = {
    "chatml": ChatFormat(stops=("<|im_end|>", "<|im_start|>")),
    "llama2": ChatFormat(stops=("[INST]",), drops_space=True),
    "end-of-turn": ChatFormat(stops=("<|endofturn|>", "<|endoftext|>", "<|user|>")),
    "reversed-words": ChatFormat(
        stops=(" Instruction:", "Instruction:"), drops_space=True, reversed_words=True
    ),
    "transcript": ChatFormat(
        stops=("\n\nUser:", "\nUser:", "\n\nAssistant:", "\nAssistant:"), drops_space=True
    ),
}
NO_TEMPLATE = "The model has no chat template, so chats are a plain transcript; --chat-template sets one."


def chat_format(asked: str | None, model: Model) -> ChatFormat:
    if asked:
        chosen = named_format(asked)
    elif model.chat_template:
        chosen = ChatFormat(model.chat_template, tool_template=model.tool_template)
    else:
        chosen = replace(named_format("transcript"), notices=(NO_TEMPLATE,))
    # If the tokenizer puts a space before every text, the model has learnt to start its replies with one.
    return replace(chosen, drops_space=True) if model.tokenizer.pads_start else chosen


def named_format(name: str) -> ChatFormat:
    path = TEMPLATES / f"{name}.jinja" if name in BUILT_IN else Path(name).expanduser()
    try:
        return replace(BUILT_IN.get(name, ChatFormat()), template=path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError):
        raise StartupError(
            f"The chat template {name[:80]!r} is not a readable UTF-8 file, nor one of {', '.join(BUILT_IN)}."
        ) from None
