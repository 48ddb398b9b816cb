"""Collects what a load has to tell the user at start-up.

Any code that a load calls may call `note`. The text goes to the collector that is open on that thread, and
is dropped if there is none, as when --watch only looks at a checkpoint.
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from enum import Enum, auto
from functools import cache
from typing import TypeVar

log = logging.getLogger("rushlight.engine")
T = TypeVar("T")
open_collector: ContextVar[list[str]] = ContextVar("notices")


class Stage(Enum):
    """Notices are shown in this order, whichever stage ran first."""

    SOURCE = auto()
    CHECKPOINT = auto()
    WEIGHTS = auto()
    TOKENIZER = auto()
    KV_CACHE = auto()
    DRAFT_MODEL = auto()


class LoadReport:
    """The notices of one load. Those about what its models share belong to the first model."""

    def __init__(self) -> None:
        self._notices = defaultdict[tuple[int, Stage], list[str]](list)

    @contextmanager
    def stage(self, stage: Stage, model_index: int = 0) -> Iterator[None]:
        with capture_notices() as notices:
            yield
        self._notices[model_index, stage] += notices

    def notices(self, model_index: int) -> tuple[str, ...]:
        return tuple(notice for stage in Stage for notice in self._notices[model_index, stage])


def note(*notices: str) -> None:
    open_collector.get([]).extend(notices)


@contextmanager
def capture_notices() -> Iterator[list[str]]:
    """Holds the block's notices back, for work that is cached or may be given up. `note` passes them on."""
    notices: list[str] = []
    token = open_collector.set(notices)
    try:
        yield notices
    finally:
        open_collector.reset(token)


@contextmanager
def log_notices() -> Iterator[None]:
    """For notices that belong to no served model."""
    with capture_notices() as notices:
        try:
            yield
        finally:
            for notice in notices:
                log.warning(notice)


def cache_with_notices(read: Callable[[], T]) -> Callable[[], T]:
    """As `functools.cache`, but every call repeats the notices of the first."""

    @cache
    def first_call() -> tuple[T, list[str]]:
        with capture_notices() as notices:
            return read(), notices

    def call() -> T:
        result, notices = first_call()
        note(*notices)
        return result

    return call
