"""Generates tokens for many requests at once. It knows no HTTP, OpenAI or Prometheus."""

from engine.errors import LoadError, PromptTooLong, QueueFull, Unavailable, UnknownCharacter
from engine.job import Job
from engine.loading.assemble import load_engine
from engine.loop import Engine
from engine.model import Model
from engine.options import EngineOptions
from engine.request import Event, Failed, Logprob, Output, Queued, Request, Sampling, Started
from engine.text.tokenizer import Tokenizer, any_of

__all__ = [
    "Engine",
    "EngineOptions",
    "Event",
    "Failed",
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
    "Tokenizer",
    "Unavailable",
    "UnknownCharacter",
    "any_of",
    "load_engine",
]
