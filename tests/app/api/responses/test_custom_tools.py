import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from app.api.openai.custom_tools import InputDecoder, InputGrammar, as_function
from tests.support.lark import accepts, matcher_for

CHARACTERS = st.sampled_from('"\\/\nud8é😀\ud83d\ude00') | st.characters()


@given(st.lists(CHARACTERS).map("".join), st.sampled_from([None, 2]), st.booleans(), st.data())
def test_the_input_is_decoded_however_the_arguments_are_cut(text, indent, as_ascii, data):
    # Joins the halves that make a pair, and replaces the others.
    expected = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    arguments = json.dumps({"input": text if as_ascii else expected}, indent=indent, ensure_ascii=as_ascii)
    cuts = sorted(data.draw(st.sets(st.integers(0, len(arguments)))))
    pieces = [arguments[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    for cutting in (pieces, arguments):
        decoder = InputDecoder()
        assert "".join(map(decoder.push, cutting)) == expected
        assert decoder.is_complete


def test_only_an_unfinished_escape_is_held_back():
    decoder = InputDecoder()
    assert [decoder.push(piece) for piece in ('{"input": "a\\', "nb\\ud83d", "\\ude00")] == ["a", "\nb", "😀"]
    assert not decoder.is_complete


@pytest.mark.parametrize("pattern", [r"a/b", r"a\/b", r"a\\/?b", "a\nb", "a\\\nb", r"^a[^/]b$"])
def test_a_regex_becomes_a_grammar_of_the_same_texts(pattern):
    tool = as_function("t", None, InputGrammar("regex", pattern), "tools[0].format")
    matcher = matcher_for(tool.input_grammar)
    texts = ["a/b", "a\\/b", "a\\b", "a\nb", "ab"]
    assert [accepts(matcher, text) for text in texts] == [bool(re.fullmatch(pattern, text)) for text in texts]
