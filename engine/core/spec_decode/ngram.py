"""Prompt-lookup drafting: proposes what followed the reply's last tokens where they appeared before."""

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from engine.core.choice import Choice

# The n-gram lengths that are tried, each with the prior rate at which its draft tokens are accepted.
PRIOR_ACCEPTANCE = {1: 0.15, 2: 0.3, 4: 0.5, 8: 0.7, 16: 0.85, 32: 0.9}
LONGEST_MATCH = max(PRIOR_ACCEPTANCE)
PRIOR_WEIGHT = 4.0  # in observed tokens
DECAY = 0.95  # of earlier observations, at each new one


def as_text(tokens: Sequence[int]) -> str:
    """One character for each token, so that `str.rfind` can do the search."""
    return "".join(map(chr, tokens))


class AcceptanceRates:
    """How often draft tokens have been right, by the length of the match that proposed them."""

    def __init__(self) -> None:
        self._accepted = [prior * PRIOR_WEIGHT for prior in PRIOR_ACCEPTANCE.values()]
        self._proposed = [PRIOR_WEIGHT for _ in PRIOR_ACCEPTANCE]

    def rate(self, match_length: int) -> float:
        bucket = bucket_of(match_length)
        return self._accepted[bucket] / self._proposed[bucket]

    def observe(self, match_length: int, was_right: bool) -> None:
        bucket = bucket_of(match_length)
        self._proposed[bucket] = self._proposed[bucket] * DECAY + 1
        self._accepted[bucket] *= DECAY
        if was_right:
            self._accepted[bucket] += 1


def bucket_of(match_length: int) -> int:
    return min(match_length, LONGEST_MATCH).bit_length() - 1


class TextMatcher:
    """Proposes drafts from one text. Unused proposals are scored too, so a low rate can recover."""

    def __init__(self) -> None:
        self._rates = AcceptanceRates()
        self._match_length = 0
        self._proposal = ""

    def observe(self, actual: str) -> None:
        """Score the last proposal against the tokens that were really generated."""
        for offset, (proposed, generated) in enumerate(zip(self._proposal, actual, strict=False)):
            self._rates.observe(self._match_length + offset, proposed == generated)
            if proposed != generated:
                break

    def propose(self, text: str, suffix: str, limit: int, min_acceptance: float) -> str:
        """What follows the longest end of `suffix` in `text`, as far as it is likely to be accepted."""
        self._match_length, self._proposal = 0, ""
        end = len(text) - 1
        for length in PRIOR_ACCEPTANCE:
            start = text.rfind(suffix[-length:], 0, end) if length <= len(suffix) else -1
            if start < 0:
                break
            end = start + length
            self._match_length, self._proposal = length, text[end : end + limit]

        acceptance = 1.0
        for offset in range(len(self._proposal)):
            acceptance *= self._rates.rate(self._match_length + offset)
            if acceptance < min_acceptance:
                return self._proposal[:offset]
        return self._proposal


class PromptLookup:
    def __init__(self, prompt: Sequence[int], prediction: Sequence[int]) -> None:
        self._conversation = ""
        # The prompt's end goes in front, so that the prediction matches from the reply's first token.
        self._prediction = as_text([*prompt[-LONGEST_MATCH:], *prediction]) if prediction else ""
        self._from_conversation = TextMatcher()
        self._from_prediction = TextMatcher()

    def draft(self, tokens: Sequence[int], limit: int, min_acceptance: float) -> list[int]:
        """Up to `limit` tokens, which all follow `tokens` with a chance of at least `min_acceptance`."""
        new = as_text(tokens[len(self._conversation) :])
        self._conversation += new
        self._from_prediction.observe(new)
        self._from_conversation.observe(new)

        suffix = self._conversation[-LONGEST_MATCH:]
        proposals = (
            self._from_prediction.propose(self._prediction, suffix, limit, min_acceptance),
            self._from_conversation.propose(self._conversation, suffix, limit, min_acceptance),
        )
        return [ord(character) for character in max(proposals, key=len)]


class NgramProposer:
    """It also drafts what a grammar or the calculator forces, since that is sure to be accepted."""

    can_always_draft = False

    def __init__(self) -> None:
        self._lookups: WeakKeyDictionary[Choice, PromptLookup] = WeakKeyDictionary()

    def propose(self, choices: Sequence[Choice], limit: int, min_acceptance: float) -> list[list[int]]:
        drafts = []
        for choice in choices:
            try:
                drafts.append(self._draft(choice, min(limit, choice.draft_room), min_acceptance))
            except Exception as error:  # its grammar has failed, which must not harm the other choices
                choice.error = error
                drafts.append([])
        # All are cut to one length, so that no reply is slowed for the sake of another.
        length = min(map(len, drafts))
        return [draft[:length] for draft in drafts] if length else []

    def record_step(self, seconds: float) -> None:
        """A lookup takes no time to speak of."""

    def _draft(self, choice: Choice, limit: int, min_acceptance: float) -> list[int]:
        if forced := choice.sampler_state.forced_tokens()[:limit]:
            return forced
        lookup = self._lookups.get(choice)
        if lookup is None:
            lookup = self._lookups[choice] = PromptLookup(choice.prompt, choice.job.request.prediction)
        return lookup.draft(choice.sampler_state.tokens, limit, min_acceptance)
