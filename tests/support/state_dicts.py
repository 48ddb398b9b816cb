"""Saves a model's tensors under another trainer's names, and checks what is served of them."""

import re

import torch

from app.chat.prompt.prompter import Prompter
from app.chat.prompt.template import chat_format
from engine import EngineOptions
from engine.loading.formats.detect import open_checkpoint
from engine.loading.report import capture_notices
from tests.support.models import all_logits, engine_for, random_tokens

TOKENS = random_tokens(40)


def renamed(state, replacements):
    for pattern, replacement in replacements.items():
        state = {re.sub(pattern, replacement, name): tensor for name, tensor in state.items()}
    return state


def assert_serves(path, model, *model_config, **options):
    """Returns the engine."""
    with torch.no_grad():
        result = model(torch.tensor([TOKENS]))
    expected = getattr(result, "logits", result)[0]
    engine = engine_for(path, precision="float32", model_config=model_config, cache_mb=20, **options)
    torch.testing.assert_close(all_logits(engine, TOKENS), expected, atol=2e-4, rtol=0)
    return engine


def opened(path, *model_config, **options):
    return open_checkpoint(path, EngineOptions(model=str(path), model_config=model_config, **options))


def notices_on_opening(path, *model_config, **options):
    with capture_notices() as notices:
        opened(path, *model_config, **options)
    return notices


def notices_of(engine):
    return " ".join(engine.model.notices)


def chat_prompt(engine, **turns):
    """The text that the model is given. Each keyword is a role, with a number if it repeats."""
    messages = [{"role": role.rstrip("0123456789"), "content": text} for role, text in turns.items()]
    ids = Prompter(engine.model, chat_format(None, engine.model), None).prompt(messages)
    return b"".join(map(engine.model.tokenizer.token_bytes, ids)).decode()
