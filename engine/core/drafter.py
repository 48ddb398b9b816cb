"""Guesses how a reply goes on, from where its last tokens appeared before."""

from collections.abc import Sequence

# The lengths of match that are tried, each with the chance that the next token agrees as well.
# These chances are only a start: each reply learns its own.
MATCHES = {1: 0.15, 2: 0.3, 4: 0.5, 8: 0.7, 16: 0.85, 32: 0.9}
LONGEST_MATCH = max(MATCHES)
PRIOR_WEIGHT = 4.0
MEMORY = 0.95  # what is left of a guess's weight after the next one


def as_text(tokens: Sequence[int]) -> str:
    """A character for each token, so that `str.rfind` does the searching."""
    return "".join(map(chr, tokens))


class Odds:
    """How often a source's guesses have come true, by the length of the match behind them."""

    def __init__(self) -> None:
        self._hits = [prior * PRIOR_WEIGHT for prior in MATCHES.values()]
        self._tries = [PRIOR_WEIGHT for _ in MATCHES]

    def of(self, match: int) -> float:
        return self._hits[rank(match)] / self._tries[rank(match)]

    def learn(self, match: int, hit: bool) -> None:
        self._hits[rank(match)] = self._hits[rank(match)] * MEMORY + hit
        self._tries[rank(match)] = self._tries[rank(match)] * MEMORY + 1


def rank(match: int) -> int:
    return min(match, LONGEST_MATCH).bit_length() - 1


class Source:
    """A text to copy from. Its guesses are scored even when they are not used, so it can win trust back."""

    def __init__(self) -> None:
        self._odds = Odds()
        self._match, self._guess = 0, ""

    def score(self, actual: str) -> None:
        for offset, (guessed, came) in enumerate(zip(self._guess, actual, strict=False)):
            self._odds.learn(self._match + offset, guessed == came)
            if guessed != came:
                break

    def guess(self, source: str, ending: str, limit: int, least_chance: float) -> str:
        """What followed the longest part of `ending` in `source`, for as long as it is likely enough."""
        self._match, self._guess = 0, ""
        end = len(source) - 1
        for length in MATCHES:
            if length > len(ending) or (start := source.rfind(ending[-length:], 0, end)) < 0:
                break
            end = start + length
            self._match, self._guess = length, source[end : end + limit]
        chance = 1.0
        for offset in range(len(self._guess)):
            if (chance := chance * self._odds.of(self._match + offset)) < least_chance:
                return self._guess[:offset]
        return self._guess


class Drafter:
    def __init__(self, prompt: Sequence[int], prediction: Sequence[int]) -> None:
        self._text = ""
        # Behind the end of the prompt, so that the prediction matches from the reply's first token.
        self._predicted = as_text([*prompt[-LONGEST_MATCH:], *prediction]) if prediction else ""
        self._conversation, self._prediction = Source(), Source()

    def draft(self, tokens: Sequence[int], limit: int, least_chance: float) -> list[int]:
        """Up to `limit` tokens that will all follow `tokens` with at least this chance."""
        new = as_text(tokens[len(self._text) :])
        self._text += new
        ending, guesses = self._text[-LONGEST_MATCH:], []
        for source, text in ((self._prediction, self._predicted), (self._conversation, self._text)):
            source.score(new)
            guesses.append(source.guess(text, ending, limit, least_chance))
        longest = max(guesses, key=len)
        return [ord(character) for character in longest]
