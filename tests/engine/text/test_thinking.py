import re
from itertools import pairwise

from hypothesis import given, settings
from hypothesis import strategies as st

from engine import Thinking
from engine.text.thinking import ThinkingSplitter

texts = st.lists(st.sampled_from(["<think>", "</think>", "<th", "</th", "<", " ", "\n", "a"])).map("".join)


def split(thinking, text, cuts):
    splitter = ThinkingSplitter(thinking)
    parts = [splitter.push(text[a:b]) for a, b in pairwise([0, *sorted(cuts), None])]
    return tuple(map("".join, zip(*parts, splitter.push("", last=True), strict=True)))


@settings(max_examples=500)
@given(texts, st.booleans(), st.lists(st.integers(0, 40)))
def test_any_cuts_give_what_a_pattern_finds_in_the_whole(text, is_open, cuts):
    block = re.fullmatch(r"\s*<think>(.*?)(?:</think>\s*(.*))?", "<think>" * is_open + text, re.DOTALL)
    expected = (block[1].strip(), block[2] or "") if block else ("", text)
    assert split(Thinking(is_open), text, cuts) == expected


@settings(max_examples=500)
@given(
    st.lists(st.sampled_from(["<r>", "<a>", "<e>", "<e><m>", "<", " ", "x"])), st.lists(st.integers(0, 30))
)
def test_markers_around_the_answer_are_dropped_too(pieces, cuts):
    thinking = Thinking(
        open_marker="<r>", close_marker="<e><m>", answer_open_markers=["<a>"], answer_close_marker="<e>"
    )
    text = "".join(pieces)
    parts = re.fullmatch(r"(?:\s*<r>(.*?)(?:<e><m>|$))?(?:\s*<a>)?(.*?)(?:<e>)?", text)
    expected = ("", parts[2]) if parts[1] is None else (parts[1].strip(), parts[2].lstrip())
    assert split(thinking, text, cuts) == expected
