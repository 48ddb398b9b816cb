from hypothesis import given
from hypothesis import strategies as st

from app.api.responses.tools import MAX_FLAT_LENGTH, FlatNames, QualifiedName

PARTS = st.sampled_from(["a", "b", "a__b", "b__a", "a__b__a", "functions", "x" * 64, "y" + "x" * 64])


@given(st.lists(st.builds(QualifiedName, st.none() | PARTS, PARTS), unique=True))
def test_every_tool_has_a_name_of_its_own(tools):
    names = FlatNames(tools)
    for tool in tools:
        flat = names.flat(tool)
        assert names.qualified(flat) == tool
        assert len(flat) <= MAX_FLAT_LENGTH if tool.namespace else flat == tool.name


def test_a_tool_that_is_no_longer_offered_keeps_its_name():
    for tool in (QualifiedName("sky", "weather"), QualifiedName("sky" * 30, "weather")):
        assert FlatNames([]).flat(tool) == FlatNames([tool]).flat(tool)
