"""Texts and a vocabulary that show how a tokenizer splits its input."""

import random
from functools import cache

import tokenizers
from tokenizers import pre_tokenizers

from tests.support.models import PROSE

FRAGMENTS = [
    "the", "he", " ", "  ", "\n", "\n\n", "It's", "IT'S", "2024", "e\u0301", "é🦊", "नमस्ते", "!?", "(x",
    "<|endoftext|>", "<|im_end|>", "<|user|>", "<s>", "</s>", "<bos>", "<new>", "<other>", "<image>",
]  # fmt: skip
_random = random.Random(0)
TEXTS = ["".join(_random.choices(FRAGMENTS, k=_random.randint(1, 8))) for _ in range(300)]


@cache
def unsplit_bpe():
    """Its merges cross every kind of boundary, so any other way to split a text gives other ids."""
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    markers = ["<|endoftext|>", "<|im_end|>"]
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=700, special_tokens=markers, initial_alphabet=pre_tokenizers.ByteLevel.alphabet()
    )
    tokenizer.train_from_iterator([text for text in TEXTS if "<" not in text] * 3 + [PROSE[:500]], trainer)
    return tokenizer
