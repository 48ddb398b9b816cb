"""Lark grammars, followed byte by byte by llguidance."""

from llguidance import LLMatcher, LLTokenizer

BYTES = LLTokenizer("byte")


def matcher_for(lark):
    matcher = LLMatcher(BYTES, LLMatcher.grammar_from_lark(lark), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def accepts(matcher, text):
    matcher = matcher.deep_copy()
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()
