"""Finds the tool calls that a model writes before it has closed its reasoning, as Qwen3.5 does."""

from llguidance import LLMatcher

from engine.request import Grammar, Thinking


class EarlyCalls:
    """Holds reasoning back from the start of a call, for as long as it would be a valid answer.

    Only the reply's end can tell a call that is meant from one that is mulled over. So the grammar does not
    constrain it, and a copy of the matcher only checks it.
    """

    def __init__(self, thinking: Thinking, grammar: Grammar) -> None:
        assert thinking.call_start
        self.has_begun = False  # the reasoning has had a call's start, valid or not
        self._call_start = thinking.call_start
        self._grammar = grammar
        self._empty_block = ("" if thinking.is_open else thinking.open_marker) + thinking.close_marker
        self._held = ""
        self._matcher: LLMatcher | None = None  # it has read all that is held

    @staticmethod
    def of(thinking: Thinking, grammar: Grammar | None) -> "EarlyCalls | None":
        return EarlyCalls(thinking, grammar) if thinking.call_start and grammar else None

    @property
    def is_whole_answer(self) -> bool:
        return self._matcher is not None and self._matcher.is_accepting()

    def push(self, reasoning: str) -> str:
        """Returns the reasoning that can be no part of the answer."""
        released = ""
        self._held += reasoning
        if self._matcher and not self._reads(reasoning):
            released = self._give_up_call()
        while not self._matcher:
            start = self._call_start.search(self._held, partial=True)
            before = self._held[: start.start()] if start else self._held
            released += self._release(len(before.rstrip()))
            if not start or start.partial:
                break
            self.has_begun = True
            self._matcher = self._grammar.matcher.deep_copy()
            if not (self._reads(self._empty_block) and self._reads(self._held.lstrip())):
                released += self._give_up_call()
        return released

    def take(self) -> str:
        """All that is held back."""
        self._matcher = None
        return self._release(len(self._held))

    def _reads(self, text: str) -> bool:
        assert self._matcher
        tokens = self._grammar.tokens_for(text)
        return not tokens or self._matcher.try_consume_tokens(tokens) == len(tokens)

    def _give_up_call(self) -> str:
        """Release its first character, so that the search goes on to the next call."""
        self._matcher = None
        return self._release(len(self._held) - len(self._held.lstrip()) + 1)

    def _release(self, length: int) -> str:
        released, self._held = self._held[:length], self._held[length:]
        return released
