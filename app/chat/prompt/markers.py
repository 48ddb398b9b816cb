"""Keeps markers that users type as text, so that only the template makes control tokens.

Before rendering, a guard goes inside each marker in the users' strings. The markers that are still
whole afterwards are the template's own.
"""

import re
from typing import Any

from engine import Tokenizer, any_of

# A lone surrogate: no request can hold one.
GUARD = "\udc00"


class Markers:
    def __init__(self, tokenizer: Tokenizer, template: str) -> None:
        self._tokenizer = tokenizer
        # Some control tokens, such as <tool_call>, are not flagged as special, but the template uses them.
        self._markers = {
            text
            for text, token in tokenizer.added.items()
            if len(text) > 1 and (token in tokenizer.special or (text[0] in "<[" and text in template))
        }
        self._whole = re.compile(f"({any_of(self._markers)})")
        self._starts = re.compile(f"(?={any_of(self._markers)})(.)", re.DOTALL)
        self._beginnings = {text[:end] for text in self._markers for end in range(1, len(text))}
        self._longest = max(map(len, self._markers), default=0)

    def guard(self, value: Any) -> Any:
        """A copy of a JSON value whose strings can make no marker, even when joined to the next."""
        if isinstance(value, dict):
            return {self.guard(key): self.guard(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.guard(item) for item in value]
        if not isinstance(value, str):
            return value
        text = self._starts.sub(rf"\1{GUARD}", value)
        trimmed = text.rstrip()  # as a template may trim it
        if any(trimmed[-size:] in self._beginnings for size in range(1, self._longest)):
            return trimmed + GUARD + text[len(trimmed) :]
        return text

    def encode(self, rendered: str) -> list[int]:
        """Stretches with no typed marker are tokenised whole, and so exactly as transformers does."""
        if GUARD not in rendered:
            return self._tokenizer.encode(rendered)
        ids: list[int] = []
        ordinary: list[str] = []
        for piece in self._whole.split(rendered):
            text = piece.replace(GUARD, "")
            if GUARD in piece and self._whole.search(text):
                ids += self._tokenizer.encode("".join(ordinary)) + self._tokenizer.encode_plain(text)
                ordinary = []
            else:
                ordinary.append(text)
        return ids + self._tokenizer.encode("".join(ordinary))
