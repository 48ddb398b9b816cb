"""Alpaca's prompt format, in which LLMs-from-scratch and litgpt train their models to follow instructions."""

from dataclasses import replace
from pathlib import Path

from engine.loading.checkpoint import Checkpoint, Conventions
from engine.loading.files.folder import read_text
from engine.loading.report import note

TEMPLATE = Path(__file__).with_name("alpaca.jinja")
ABOUT_INPUT = ", paired with an input that provides further context"
NOT_TUNED = (
    "Chats are put in Alpaca's format, as the book's chapter 7 trains it. "
    "For a model that is only pretrained, use /v1/completions, or --chat-template transcript."
)
OTHER_FORMAT = "Going by its name, it was trained on Phi-3's prompt format. Give that with --chat-template."


def alpaca_template(mentions_input: bool = False, starts_with_bos: bool = False) -> str:
    bos = "{{- bos_token -}}\n" if starts_with_bos else ""
    about_input = ABOUT_INPUT if mentions_input else ""
    return f"{{% set about_input = {about_input!r} %}}\n{bos}{read_text(TEMPLATE)}"


def with_alpaca(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    """For the GPT of LLMs-from-scratch, whose files do not say how it is prompted."""
    if "phi3-prompt" in path.name:  # one of the book's exercises
        note(OTHER_FORMAT)
        return checkpoint
    if "sft" not in path.name.lower():
        note(NOT_TUNED)
    return replace(checkpoint, conventions=Conventions(chat_template=alpaca_template()))
