"""nanochat's chat format. None of its files records it, but its tokenizer's markers imply it."""

from pathlib import Path

from engine.loading.checkpoint import Conventions
from engine.loading.files.folder import read_text
from engine.text.tokenizer import Tokenizer

TEMPLATE = Path(__file__).with_name("nanochat.jinja")
TURN_MARKERS = ("<|user_start|>", "<|user_end|>", "<|assistant_start|>", "<|assistant_end|>")


def nanochat_conventions(tokenizer: Tokenizer) -> Conventions:
    """Empty for any other tokenizer."""
    added = tokenizer.added
    if not all(marker in added for marker in ("<|bos|>", *TURN_MARKERS)):
        return Conventions()
    return Conventions(
        chat_template=read_text(TEMPLATE),
        named_tokens={"bos_token": "<|bos|>", "eos_token": "<|assistant_end|>"},
        end_tokens=frozenset({added["<|bos|>"], added["<|assistant_end|>"]}),
    )
