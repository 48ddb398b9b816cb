"""Tokens that stand for sound instead of text."""

from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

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
        if not (tokens := range(int(first), int(last or first) + 1)):
            raise LoadError(f"--code-tokens {options.code_tokens} is empty. Give the lower id first.")
        return Codes(tokens, options.codebooks, options.codebook_offset)

    def check(self, frame: Tensor) -> None:
        if (
            frame.is_floating_point()
            and self.offset
            and frame.shape[1] > self.offset
            and not self._spans_all(frame)
        ):
            raise LoadError(
                f"The class gives logits for {frame.shape[1]} codes. Set --codebook-offset to that."
            )

    def own_logits(self, frame: Tensor) -> Tensor:
        """[codebooks, codes], whether each codebook has logits for its own codes or for all."""
        if self._spans_all(frame):
            return frame.reshape(self.codebooks, self.codebooks, -1).diagonal().T.float()
        return frame.float()

    def with_offsets(self, codes: Sequence[int]) -> list[int]:
        return [code + book * self.offset for book, code in enumerate(codes)]

    def without_offsets(self, codes: Sequence[int]) -> list[int]:
        return [code % self.offset if self.offset else code for code in codes]

    def _spans_all(self, frame: Tensor) -> bool:
        return frame.shape[1] == self.codebooks * self.offset
