"""How the GPT of LLMs-from-scratch is prompted. Its files say nothing of that."""

from dataclasses import replace
from pathlib import Path

from engine.loading.checkpoint import Checkpoint, Conventions
from engine.loading.formats.trainers.alpaca import alpaca_template

NOT_TUNED = (
    "Chats are put in Alpaca's format, as the book's chapter 7 trains it. "
    "For a model that is only pretrained, use /v1/completions, or --chat-template transcript."
)
OTHER_FORMAT = "Going by its name, it was trained on Phi-3's prompt format. Give that with --chat-template."


def with_alpaca(checkpoint: Checkpoint, path: Path) -> Checkpoint:
    if "phi3-prompt" in path.name:  # one of the book's exercises
        return replace(checkpoint, notices=(*checkpoint.notices, OTHER_FORMAT))
    notices = () if "sft" in path.name.lower() else (NOT_TUNED,)
    conventions = Conventions(chat_template=alpaca_template())
    return replace(checkpoint, conventions=conventions, notices=(*checkpoint.notices, *notices))
