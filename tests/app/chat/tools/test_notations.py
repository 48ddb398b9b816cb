"""Each way of writing arguments, in a real template that has it. jsonschema is the oracle."""

import json
import random

import numpy
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator

from app.chat.tools.grammar.exact_schemas import FORMATS
from app.chat.tools.toolbox import Tool
from app.errors import InvalidInput
from engine.sampling.grammar import GrammarState
from tests.support.models import engine_for
from tests.support.real_templates import SOURCES, Reply, TemplateModel, calls_of
from tests.support.schemas import EMITTED, FULL

pytestmark = pytest.mark.slow
TEMPLATES = {
    "json": "mistral_medium_3_5",
    "tags": "qwen3_5_nothink",
    "tags without padding": "glm4_7",
    "tags with types": "deepseekv4_1_flash",
    "tags around python": "qwen3_coder_v2",
    "python": "lfm2_v2",
    "python without escapes": "lfm2_2_5",
    "python around json": "olmo3_instruct",
    "bare keys": "gemma4",
}
SHORT = {"type": "string", "maxLength": 5}
FIELDS = {
    "short": SHORT | {"minLength": 2},
    "pattern": {"type": "string", "pattern": "^[a-c]{2}/[0-9]$|^x$"},
    "enum": {"enum": ["a b", "it's", "1", 2, None, True]},
    "nullable": {"type": ["string", "null"], "enum": ["a", "None of it"]},
    "union": {"anyOf": [SHORT, {"type": "integer", "minimum": 500, "maximum": 600}, {"type": "null"}]},
    "list": {"type": "array", "items": {"anyOf": [SHORT, {"type": "boolean"}]}, "maxItems": 2},
    "nested": {"type": "object", "properties": {"a b": SHORT, "c:": {"const": 1}}, "required": ["a b", "c:"]},
    "record": {"type": "object", "patternProperties": {"^k[0-9]$": SHORT}, "maxProperties": 2},
}


def tool(strict=False, **fields):
    return Tool("act", "Acts", {"type": "object", "properties": fields, "required": list(fields)}, strict)


@pytest.fixture(scope="module", params=TEMPLATES)
def notation(request):
    return request.param


@pytest.fixture(scope="module")
def model(tiny, notation):
    return TemplateModel(engine_for(tiny).model, SOURCES[TEMPLATES[notation]])


def random_reply(model, prepared, dice, start):
    """Tokens picked blindly from what the grammar allows. None if they do not come to an end."""
    state = GrammarState(prepared.request.grammar, model.model.end_tokens)
    tokens = model.tokenizer.encode(start)
    for token in tokens:
        state.advance(token)
    for _ in range(600):
        allowed = numpy.flatnonzero(~state.banned_tokens()).tolist()
        if state.is_complete or model.model.end_tokens.intersection(allowed):
            return tokens
        tokens.append(dice.choice(allowed))
        state.advance(tokens[-1])
    return None


def check_random_calls(model, the_tool, count):
    dice = random.Random(0)
    prepared = model.prepare([the_tool], required=True, parallel=False, choices=count)
    is_open = prepared.request.thinking.is_open
    start = model.written([the_tool], calls_of(("act", {}))).partition("act")[0]
    assert is_open == ("</think>" in start)
    oracle = Draft202012Validator(the_tool.parameters, format_checker=Draft202012Validator.FORMAT_CHECKER)
    replies = list(filter(None, (random_reply(model, prepared, dice, start) for _ in range(count))))
    assert replies
    for tokens in replies:
        [(_, arguments)] = model.parse(prepared, tokens).decoded_calls
        assert oracle.is_valid(arguments), model.oracle.decode(tokens)


@pytest.mark.parametrize("field", FIELDS)
def test_whatever_a_strict_tools_grammar_allows_is_valid(model, field):
    check_random_calls(model, tool(strict=True, value=FIELDS[field], other={"const": 1}), count=12)


def test_formats_are_enforced_where_strings_are_raw(tiny):
    model = TemplateModel(engine_for(tiny).model, SOURCES[TEMPLATES["tags"]])
    examples = {
        "date-time": "2024-02-29T23:59:00.5+01:00", "time": "08:30:00Z", "date": "2000-02-29",
        "duration": "P1DT2H", "email": "a.b+c@d-e.org", "hostname": "a-b.org", "ipv4": "10.0.0.255",
        "ipv6": "2001:db8::1", "uuid": "123e4567-e89b-12d3-a456-426614174000",
        "uri": "https://a.org/b%20?c=d#e",
    }  # fmt: skip
    for name in FORMATS:
        the_tool = tool(strict=True, value={"type": "string", "format": name, "maxLength": 40})
        check_random_calls(model, the_tool, count=6)
        for value in (examples[name], "2023-02-29 ?"):
            text = model.written([the_tool], calls_of(("act", {"value": value})))
            assert model.allows(model.prepare([the_tool]), text) == (value == examples[name])


@pytest.mark.parametrize("strict", [False, True])
def test_valid_values_are_allowed_and_keep_their_types(model, strict):
    the_tool = tool(strict, **FIELDS)
    first = {
        "short": "12", "pattern": "ab/1", "enum": "1", "nullable": "None of it", "union": 555,
        "list": ["1", True],
        "nested": {"a b": "é", "c:": 1}, "record": {"k1": ""},
    }  # fmt: skip
    second = first | {"short": "a\nb", "enum": "it's", "union": None, "list": [], "record": {}}
    for arguments in (
        first,
        second,
        first | {"enum": None, "union": "No"},
        first | {"enum": 2, "union": "5a"},
    ):
        text = model.written([the_tool], calls_of(("act", arguments)))
        text = text.replace("c::", '"c:":')  # no bare key can hold a colon
        assert model.read(text, [the_tool]).decoded_calls == [("act", arguments)]
        assert model.allows(model.prepare([the_tool]), text)


@pytest.mark.parametrize("library", ["pydantic", "zod 4"])
def test_what_libraries_emit_can_be_called(model, library):
    schema = EMITTED[library]
    the_tool = Tool("act", "Acts", schema)
    listed = schema.get("properties") or schema["$defs"]["Fields"]["properties"]
    arguments = {key: value for key, value in FULL.items() if key in listed}
    text = model.written([tool()], calls_of(("act", arguments)))
    assert model.read(text, [the_tool]).decoded_calls == [("act", arguments)]
    assert model.allows(model.prepare([the_tool]), text)


texts = st.lists(
    st.sampled_from(["a", " ", "\n", '"', "'", "\\", "n", "é🦊", "<", "</", "1", "None", "}"])
).map("".join)
values = st.recursive(
    texts | st.integers() | st.booleans() | st.none(),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["k", "a b"]), inner),
    max_leaves=5,
)


@settings(max_examples=25)
@given(texts, st.lists(values, max_size=2))
def test_any_value_is_read_back(model, text, items):
    the_tool = tool(text={"type": "string"}, items={"type": "array"})
    arguments = {"text": text, "items": items}
    written = model.written([the_tool], calls_of(("act", arguments)))
    assert model.read(written, [the_tool]).decoded_calls == [("act", arguments)]
    assert model.allows(model.prepare([the_tool]), written)


@pytest.mark.parametrize("code", ["print('a')", "f('a', 'b')('c') + 1", 'print("a", 1)', "['a', ('b',)]"])
def test_code_with_quotes_in_it_stays_whole(model, code):
    the_tool = tool(code={"type": "string"}, more={"type": "string"})
    calls = [("act", {"code": code, "more": code})] * 2
    written = model.written([the_tool], calls_of(*calls))
    assert model.read(written, [the_tool]).decoded_calls == calls
    assert model.allows(model.prepare([the_tool]), written)


def test_a_string_is_streamed_and_a_call_that_is_cut_short_ends_in_length(model):
    the_tool = tool(text={"type": ["string", "null"]})
    written = model.written([the_tool], calls_of(("act", {"text": "Once upon a time"})))
    reply = model.parse(
        model.prepare([the_tool]), model.tokenizer.encode(written.partition(" a time")[0]), cut=True
    )
    assert reply == Reply(calls=[("act", '{"text": "Once upon')])


def test_what_a_strict_tool_cannot_be_held_to_is_refused(model, notation):
    with pytest.raises(InvalidInput, match="uniqueItems"):
        model.prepare([tool(strict=True, value={"type": "array", "uniqueItems": True})])
    with pytest.raises(InvalidInput, match="tool 'act'"):
        model.prepare([tool(strict=True, value={"type": "string", "pattern": "(?=a)"})])
    assert model.prepare([tool(value={"type": "string", "pattern": "(?=a)/\n\\"})])
    if notation != "json":
        counted = {"type": "object", "properties": {"a": {}, "b": {}}, "maxProperties": 1}
        with pytest.raises(InvalidInput, match="maxProperties"):
            model.prepare([tool(strict=True, value=counted)])


def test_a_tools_input_is_held_to_its_grammar(model):
    lark = 'start: "Begin" LF line+ "End" LF\nline: "+" /.*/ LF\n%import common.LF'
    the_tool = Tool("act", "Acts", tool(input={"type": "string"}).parameters, True, input_grammar=lark)
    for text, is_valid in [('Begin\n+a "b" \\n\n+\nEnd\n', True), ("Begin\nEnd\n", False)]:
        call = calls_of(("act", {"input": text}))
        written = model.written([the_tool], call)
        if "input='" in written:
            written = written.partition("'")[0] + json.dumps(text) + written.rpartition("'")[2]
        assert model.allows(model.prepare([the_tool]), written) == is_valid
        assert model.read(written, [the_tool]).decoded_calls == [("act", {"input": text})]
    for bad in ("start: missing", 'start: "a"\n}\nother: %lark {\nstart: "b"'):
        with pytest.raises(InvalidInput, match="grammar of the tool 'act'"):
            model.prepare([Tool("act", parameters=the_tool.parameters, input_grammar=bad)])


def test_an_answer_is_held_to_its_grammar_after_the_reasoning(tiny):
    model = TemplateModel(engine_for(tiny).model, SOURCES["mistral_medium_3_5"])
    prepared = model.prepare(grammar='start: "yes" | "no"')
    verdicts = [model.allows(prepared, text) for text in ("no", "[THINK]Hm[/THINK] yes", "maybe", "yes!")]
    assert verdicts == [True, True, False, False]
    with pytest.raises(InvalidInput, match="grammar of the answer"):
        model.prepare(grammar="start: missing")
