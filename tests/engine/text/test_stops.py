from hypothesis import given
from hypothesis import strategies as st

from engine.text.stops import StopMatcher


def expected(text, stops):
    for end in range(len(text) + 1):
        if ending := [stop for stop in stops if text[:end].endswith(stop)]:
            return text[: end - max(map(len, ending))], True
    return text, False


@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=5), max_size=3))
def test_any_cutting_gives_one_result_and_holds_back_only_what_could_be_a_stop(pieces, stops):
    matcher, seen, sent = StopMatcher(stops), "", ""
    for piece in pieces:
        seen, sent = seen + piece, sent + matcher.push(piece)
        if matcher.stopped:
            break
        held = seen[len(sent) :]
        assert not held or any(stop.startswith(held) for stop in stops)
    assert (sent + matcher.flush(), matcher.stopped) == expected("".join(pieces), stops)
