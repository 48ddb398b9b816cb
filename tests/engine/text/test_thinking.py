import re
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from engine.text.thinking import ThinkingSplitter

texts = st.lists(st.sampled_from(["<think>", "</think>", "<th", "</th", "<", " ", "\n", "a"])).map("".join)


@settings(max_examples=500)
@given(texts, st.booleans(), st.lists(st.integers(0, 40)))
def test_any_cuts_give_what_a_pattern_finds_in_the_whole(text, is_open, cuts):
    splitter = ThinkingSplitter(is_open)
    parts = [splitter.push(text[a:b]) for a, b in pairwise([0, *sorted(cuts), None])] + [
        splitter.push("", last=True)
    ]
    block = re.fullmatch(r"\s*<think>(.*?)(?:</think>\s*(.*))?", "<think>" * is_open + text, re.DOTALL)
    expected = (block[1].strip(), block[2] or "") if block else ("", text)
    assert tuple(map("".join, zip(*parts, strict=True))) == expected
