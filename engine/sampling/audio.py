"""Finds the audio codes that go with a sampled token."""

from engine.audio import Codes
from engine.backends.fallback.module import FramedRunner
from engine.backends.runner import Runner
from engine.sampling.state import SamplerState
from engine.sequence import Sequence


def sample_codes(
    codes: Codes, runner: Runner, token: int, row: int, state: SamplerState, sequence: Sequence
) -> list[int]:
    """Call this before `state` advances. A token that stands for text has no codes."""
    if token not in codes.tokens or token in state.end_tokens:
        return []
    if not isinstance(runner, FramedRunner):
        return [token - codes.tokens.start]
    # Stream 0 is the token's own, so each codebook gets a random number of its own.
    return runner.sample_frame(row, sequence, lambda size, codebook: state.params(size, stream=1 + codebook))
