"""Generates tokens for many requests at once. It knows no HTTP, OpenAI or Prometheus."""

from importlib import import_module
from typing import TYPE_CHECKING

from engine.errors import BadGrammar, LoadError, PromptTooLong, QueueFull, Unavailable, UnknownCharacter
from engine.options import EngineOptions
from engine.text.thinking import THINK_CLOSE, THINK_OPEN
from engine.text.tokenizer import Tokenizer, any_of

# The rest is imported on first use. Torch takes seconds, and `--help` or a mistyped setting should not.
if TYPE_CHECKING:
    from engine.core.engine import Engine
    from engine.core.job import Job
    from engine.loading.assemble import load_engine
    from engine.loading.hub import locate
    from engine.model import Model
    from engine.request import Event, Failed, Logprob, Output, Queued, Request, Sampling, Started, Thinking
    from engine.sampling.grammar import Grammar, GrammarCompiler
    from engine.sampling.grammar_trial import first_that_compile
else:
    HOMES = (
        "sampling.grammar", "sampling.grammar_trial", "core.job", "loading.assemble", "loading.hub", "model",
        "request", "core.engine",
    )  # fmt: skip

    def __getattr__(name: str) -> object:
        for home in HOMES if name in __all__ else ():
            if hasattr(module := import_module(f"engine.{home}"), name):
                return getattr(module, name)
        raise AttributeError(f"module 'engine' has no attribute {name!r}")


__all__ = [
    "THINK_CLOSE",
    "THINK_OPEN",
    "BadGrammar",
    "Engine",
    "EngineOptions",
    "Event",
    "Failed",
    "Grammar",
    "GrammarCompiler",
    "Job",
    "LoadError",
    "Logprob",
    "Model",
    "Output",
    "PromptTooLong",
    "QueueFull",
    "Queued",
    "Request",
    "Sampling",
    "Started",
    "Thinking",
    "Tokenizer",
    "Unavailable",
    "UnknownCharacter",
    "any_of",
    "first_that_compile",
    "load_engine",
    "locate",
]
