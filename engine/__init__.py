"""Generates tokens for many requests at once. It knows no HTTP, OpenAI or Prometheus."""

from engine.errors import BadGrammar, LoadError, PromptTooLong, QueueFull, Unavailable, UnknownCharacter
from engine.generation.grammar import Grammar, GrammarCompiler
from engine.generation.grammar_trial import first_that_compile
from engine.job import Job
from engine.loading.assemble import load_engine
from engine.loading.hub import locate
from engine.model import Model
from engine.options import EngineOptions
from engine.request import Event, Failed, Logprob, Output, Queued, Request, Sampling, Started, Thinking
from engine.supervisor import Engine
from engine.text.thinking import THINK_CLOSE, THINK_OPEN
from engine.text.tokenizer import Tokenizer, any_of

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
