"""Fill-in-the-middle prompts: the texts before and after a gap, between the model's own markers."""

from typing import NamedTuple

from app import limits
from app.errors import unsupported
from engine import Model, PromptTooLong, Tokenizer

# When both texts are too long, the suffix gets this share of the room. The prefix says more about the gap.
SUFFIX_SHARE = 1 / 4


class Format(NamedTuple):
    prefix: str
    suffix: str
    middle: str | None  # without one, the suffix comes first and the model simply continues the prefix
    ends: tuple[str, ...] = ()  # further markers that end the gap, if the model has them


FORMATS = (
    # Qwen, Granite 4 and CodeGemma
    Format(
        "<|fim_prefix|>",
        "<|fim_suffix|>",
        "<|fim_middle|>",
        (
            "<|fim_pad|>",
            "<|file_sep|>",
            "<|file_separator|>",
            "<|repo_name|>",
            "<|filename|>",
            "<|reponame|>",
        ),
    ),
    # StarCoder and Granite 3
    Format(
        "<fim_prefix>",
        "<fim_suffix>",
        "<fim_middle>",
        ("<fim_pad>", "<file_sep>", "<repo_name>", "<filename>", "<reponame>"),
    ),
    # DeepSeek
    Format("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>", ("<|EOT|>",)),
    # CodeLlama
    Format("▁<PRE>", "▁<SUF>", "▁<MID>", ("▁<EOT>",)),
    # Codestral
    Format("[PREFIX]", "[SUFFIX]", None, ("[MIDDLE]",)),
)
# In training, the end-of-document token ended a gap. A chat model may not list it among its end tokens.
DOCUMENT_ENDS = ("<|endoftext|>", "<|end_of_text|>", "<eos>", "</s>")


class Side(NamedTuple):
    tokens: list[int]  # those nearest to the gap
    total: int  # an estimate, if the text is huge


class Infill:
    """Makes the prompts of one request, which all share its suffix."""

    def __init__(self, model: Model, suffix: str) -> None:
        self._tokenizer = tokenizer = model.tokenizer
        self._context = model.context
        self._format = found = format_of(tokenizer)
        names = filter(None, (found.prefix, found.suffix, found.middle, *found.ends, *DOCUMENT_ENDS))
        self._markers = {
            name: token for name in names if (token := marker_token(name, tokenizer)) is not None
        }
        self.end_tokens = frozenset(self._markers.values())
        self._suffix = self._side(suffix, is_prefix=False)

    def prompt(self, text: str, room: int | None) -> tuple[list[int], int]:
        """The tokens, and how many were dropped. To fit a `room`, the farthest from the gap are dropped."""
        prefix, suffix = self._side(text, is_prefix=True), self._suffix
        frame = len(self._framed([], []))
        total = frame + prefix.total + suffix.total
        if room is None:
            if total > self._context:
                raise PromptTooLong(total, self._context)
            return self._framed(prefix.tokens, suffix.tokens), 0

        room = max(room - frame, 0)
        kept_suffix = suffix.tokens[: max(room - prefix.total, int(room * SUFFIX_SHARE))]
        excess = max(len(prefix.tokens) + len(kept_suffix) - room, 0)
        tokens = self._framed(prefix.tokens[excess:], kept_suffix)
        return tokens, total - len(tokens)

    def _framed(self, prefix: list[int], suffix: list[int]) -> list[int]:
        before = [self._markers[self._format.prefix], *prefix]
        after = [self._markers[self._format.suffix], *suffix]
        if self._format.middle is None:
            return [*self._tokenizer.start, *after, *before]
        return [*self._tokenizer.start, *before, *after, self._markers[self._format.middle]]

    def _side(self, text: str, is_prefix: bool) -> Side:
        # A huge text is tokenised only near the gap.
        size = limits.CHARACTERS_PER_TOKEN * self._context
        while True:
            near = text[-size:] if is_prefix else text[:size]
            tokens = self._encode(near, is_prefix)
            if len(near) == len(text):
                return Side(tokens, len(tokens))
            if len(tokens) > self._context:
                return Side(tokens, len(tokens) * len(text) // len(near))
            if size >= limits.most_characters(self._context):
                raise PromptTooLong(len(text) // limits.CHARACTERS_PER_TOKEN, self._context)
            size *= 2

    def _encode(self, text: str, is_prefix: bool) -> list[int]:
        # SentencePiece puts a space before a text. In training, the prefix had it and the suffix did not.
        unpadded = None if is_prefix else self._tokenizer.encode_continuation(text)
        tokens = []
        for token in unpadded or self._tokenizer.encode_plain(text):
            # Some vocabularies hold the markers as ordinary pieces, which plain text can make too.
            tokens += self._spelt_out(token) if token in self.end_tokens else [token]
        return tokens

    def _spelt_out(self, marker: int) -> list[int]:
        letters = self._tokenizer.token_bytes(marker).decode().replace("▁", " ")
        return [token for letter in letters for token in self._tokenizer.encode_continuation(letter) or ()]


def format_of(tokenizer: Tokenizer) -> Format:
    for candidate in FORMATS:
        needed = filter(None, (candidate.prefix, candidate.suffix, candidate.middle))
        if all(marker_token(name, tokenizer) is not None for name in needed):
            return candidate
    raise unsupported("suffix", "This model has no fill-in-the-middle tokens. Leave 'suffix' out.")


def marker_token(name: str, tokenizer: Tokenizer) -> int | None:
    if name in tokenizer.added or not name.startswith("▁"):
        return tokenizer.added.get(name)
    # CodeLlama's markers are ordinary pieces, unless its tokenizer's files add them.
    spelt = name.replace("▁", " ")
    tokens = tokenizer.encode_continuation(spelt)
    return tokens[0] if tokens and len(tokens) == 1 else None
