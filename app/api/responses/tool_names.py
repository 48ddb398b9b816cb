"""Gives each tool of a namespace the one flat name by which the model knows it."""

import hashlib
import json
from collections.abc import Collection
from itertools import count
from typing import NamedTuple

MAX_FLAT_LENGTH = 64  # OpenAI's limit on a function's name, which models are trained within
DIGEST_LENGTH = 8
DEFAULT_NAMESPACE = "functions"  # prompts mention its tools by their bare names


class QualifiedName(NamedTuple):
    namespace: str | None
    name: str


class FlatNames:
    """A name depends on the other tools only if it clashes, so adding a tool keeps the history's prompt."""

    def __init__(self, names: Collection[QualifiedName]) -> None:
        self._qualified = {each.name: each for each in names if each.namespace is None}
        self._flat = {each: flat for flat, each in self._qualified.items()}
        for each in names:
            flat = self.flat(each)
            self._flat[each] = flat
            self._qualified[flat] = each

    def qualified(self, flat: str) -> QualifiedName:
        return self._qualified[flat]

    def flat(self, qualified: QualifiedName) -> str:
        """An earlier call may name a tool that is no longer offered, and gets a name too."""
        if qualified in self._flat:
            return self._flat[qualified]
        namespace, name = qualified
        if namespace is None:
            return name
        joined = name if namespace == DEFAULT_NAMESPACE else f"{namespace}__{name}"
        if len(joined) <= MAX_FLAT_LENGTH and joined not in self._qualified:
            return joined
        # The end holds the tool's own name, which tells the model more than the namespace does.
        stem = joined[-(MAX_FLAT_LENGTH - DIGEST_LENGTH - 1) :]
        candidates = (f"{stem}_{digest(qualified, attempt)}" for attempt in count())
        return next(each for each in candidates if each not in self._qualified)


def digest(qualified: QualifiedName, attempt: int) -> str:
    return hashlib.sha256(json.dumps([qualified, attempt]).encode()).hexdigest()[:DIGEST_LENGTH]
