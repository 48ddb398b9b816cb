import json
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.chat.tools.parse.calls import Arguments, CallParser, CallStart
from app.chat.tools.toolbox import Tool
from tests.support.tool_models import JSON_SYNTAXES

NAMES = ["a", "ab", 'é/"(']
SYNTAXES = pytest.mark.parametrize("syntax", JSON_SYNTAXES.values(), ids=JSON_SYNTAXES)
SCRAPS = [
    "<tool_call>", "</tool_call>", "[TOOL_CALLS][", "<|python_tag|>", '{"name": "a", "arguments":',
    '{"name": "ab"', ', "parameters": ', '{"name": "z", "arguments": {}}', "{}", "{", "}", "]", '"',
    "\\", ",", ";", " ", "\n", "text", "<", ', "id": "x1"',
]  # fmt: skip
values = st.recursive(
    st.text('{}"\\ a</>') | st.just("</tool_call>"), lambda inner: st.dictionaries(st.just("k"), inner)
)


def parse(syntax, pieces):
    parser, text, calls = CallParser(syntax.syntax, list(map(Tool, NAMES))), "", []
    for piece in [found for each in pieces for found in parser.push(each)] + parser.finish():
        if isinstance(piece, CallStart):
            calls.append([piece.name, ""])
        elif isinstance(piece, Arguments):
            calls[-1][1] += piece.text
        else:
            text += piece.text
    return text, calls, parser.in_arguments


@pytest.mark.slow
@SYNTAXES
@settings(max_examples=200)
@given(data=st.data())
def test_one_result_however_the_text_is_cut(syntax, data):
    whole_calls = st.sampled_from([syntax.write(name, '{"k": "}"}') for name in NAMES])
    text = "".join(
        data.draw(st.lists(st.sampled_from(SCRAPS) | whole_calls | whole_calls.map(lambda call: call[:-1])))
    )
    cuts = sorted(data.draw(st.lists(st.integers(0, len(text)))))
    whole = parse(syntax, [text])
    assert parse(syntax, [text[a:b] for a, b in pairwise([0, *cuts, len(text)])]) == whole
    assert parse(syntax, text) == whole
    assert whole[1] or whole[0] == text


@SYNTAXES
@given(st.sampled_from(NAMES), values)
def test_what_is_written_is_read_back(syntax, name, value):
    arguments = json.dumps({"k": value})
    assert parse(syntax, f" \n{syntax.write(name, arguments)}\n") == ("", [[name, arguments]], False)


@pytest.mark.parametrize(
    "text",
    [
        "Write <tool_call> to call.\n",
        '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>',
        '<tool_call>{"name": "a"} ',
        '{"name": "a", "age": 3}',
        'Like so: {"name": "a", "parameters": {}}',
        "[TOOL_CALLS] are made <tool",
    ],
)
@SYNTAXES
def test_what_only_looks_like_a_call_is_text(syntax, text):
    assert parse(syntax, text) == (text, [], False)
