"""Audio codes: tokens that stand for sound instead of text."""

from dataclasses import dataclass

from engine.errors import LoadError
from engine.options import EngineOptions


@dataclass(frozen=True)
class Codes:
    tokens: range
    codebooks: int  # in the frame that comes with each of those tokens; with 0, the token is the code
    offset: int  # codebook i is fed back with i times this added

    @staticmethod
    def of(options: EngineOptions) -> "Codes | None":
        if options.codebooks and not (options.code_tokens and options.model_class):
            raise LoadError("--codebooks needs --code-tokens, and a --model-class that returns frames.")
        if not options.code_tokens:
            return None
        first, _, last = options.code_tokens.partition("-")
        tokens = range(int(first), int(last or first) + 1)
        if not tokens:
            raise LoadError(f"--code-tokens {options.code_tokens} is empty. Give the lower id first.")
        return Codes(tokens, options.codebooks, options.codebook_offset)

    def check_within(self, vocab_size: int) -> None:
        if self.tokens.stop > vocab_size:
            raise LoadError(
                f"--code-tokens goes beyond the model's last token. End it at {vocab_size - 1} or before."
            )
