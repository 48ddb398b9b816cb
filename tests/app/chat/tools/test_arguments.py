"""The grammar of a tool that is not strict, with jsonschema as the oracle."""

import json
import random
from itertools import permutations

import pytest
from jsonschema.validators import validator_for

from app.chat.tools.grammar.compiler import GrammarCache, GrammarSpec
from app.chat.tools.syntax import HERMES
from app.chat.tools.toolbox import Tool, Toolbox
from engine import GrammarCompiler
from engine.sampling.grammar import GrammarState
from tests.support.models import engine_for
from tests.support.schemas import DOT, EMITTED, FULL, Fields
from tests.support.tool_models import hermes_call, scripted, tool_model

pytestmark = pytest.mark.slow
END = 2
INTEGER = {"type": "integer"}
READ = {"properties": {"path": {"type": "string"}, "offset": INTEGER, "limit": INTEGER}, "required": ["path"]}


VALUES = [None, True, 0, 5, 1.5, "a", "text", [], [False], [1], {}, DOT, {"at": DOT, "kind": "dot"}]


@pytest.fixture(scope="module")
def allows(tiny):
    model = engine_for(tiny).model
    grammars = GrammarCache(GrammarCompiler(model.tokenizer, model.vocab_size, ()))

    def allows(schema, arguments):
        toolbox = Toolbox([Tool("a", parameters=schema)], required=True)
        state = GrammarState(grammars.get(GrammarSpec(toolbox, HERMES, None, "none", False)), [END])
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
        for token in model.tokenizer.encode_plain(hermes_call("a", text)):
            if state.banned_tokens()[token]:
                return False
            state.advance(token)
        return not state.banned_tokens()[END]

    return allows


def test_a_call_keeps_the_arguments_that_the_model_writes_out_of_order(tmp_path):
    arguments = '{"limit": 5, "path": "a", "offset": 10}'
    with scripted(tool_model(tmp_path, "hermes")) as ask:
        said = ask(hermes_call("read", arguments), tools=[{"function": {"name": "read", "parameters": READ}}])
    assert said["calls"] == [("read", arguments)]


def test_keys_come_in_any_order_but_once_each_and_with_the_required_ones(allows):
    values = {"path": "a", "offset": 1, "limit": 2}
    for size in range(4):
        for keys in permutations(values, size):
            assert allows(READ, {key: values[key] for key in keys}) == ("path" in keys)
    assert not allows(READ, '{"path": "a", "path": "b"}')
    assert not allows(READ, '{"path": "a",}')


@pytest.mark.parametrize("required", [0, 3, 64, 70])
def test_more_keys_than_a_rule_can_track(allows, required):
    keys = [f"key{number}" for number in range(80)]
    schema = {"properties": dict.fromkeys(keys, INTEGER), "required": keys[:required]}
    in_reverse = keys[70:] + keys[:64][::-1] + keys[64:70]
    assert allows(schema, dict.fromkeys(in_reverse, 1))
    if required:
        assert not allows(schema, {key: 1 for key in in_reverse if key != keys[required - 1]})


@pytest.mark.parametrize("library", EMITTED)
def test_what_libraries_emit_is_enforced_as_jsonschema_does(allows, library):
    schema = EMITTED[library]
    oracle = validator_for(schema)(schema, format_checker=validator_for(schema).FORMAT_CHECKER)
    listed = schema.get("properties", Fields.model_fields)  # a recursive model is only a reference
    pairs = [(key, value) for key, value in FULL.items() if key in listed]
    dice = random.Random(0)
    for key, own in pairs:
        for value in [own, *VALUES]:
            arguments = dict(dice.sample(pairs, len(pairs))) | {key: value}
            # This target's `undefined` is "not any type but object", which lets every object through.
            is_loophole = library == "zod 3 for OpenAI" and key in ("undefined_or", "fallback")
            if not (is_loophole and isinstance(value, dict)):
                assert allows(schema, arguments) == oracle.is_valid(arguments), (key, value)


@pytest.mark.parametrize(
    ("field", "good", "bad"),
    [
        ({"type": "string", "pattern": "(?=a)", "maxLength": 3}, "abc", ["abcd", 1, None]),
        ({"type": "array", "items": INTEGER, "uniqueItems": True}, [1, 2], [["a"], 1]),
        ({"type": "integer", "not": {"const": 3}, "minimum": 0}, 4, [-1, "a"]),
        ({"anyOf": [{"$ref": "#/missing"}, INTEGER]}, 4, ["a", {}]),
        ({"type": "integer", "$ref": "https://example.com/a"}, 4, ["a"]),
        ({"type": "integer", "minimum": -1e308, "maximum": "many"}, 4, ["a"]),
        ({"oneOf": [INTEGER, {"type": "number"}]}, 1.5, ["a"]),
        ({"allOf": [{"type": "number"}, {"type": ["integer", "null"]}]}, 1, [1.5, None]),
        ({"type": "object", "additionalProperties": INTEGER, "if": {}}, {"a": 1}, [{"a": "b"}, 1]),
        ({"properties": {'é"/': INTEGER}, "additionalProperties": True}, {"b": [], 'é"/': 1}, [{'é"/': ""}]),
    ],
    ids=str,
)
def test_what_cannot_be_enforced_widens_nothing_else(allows, field, good, bad):
    schema = {"properties": {"field": field, "other": INTEGER}}
    assert allows(schema, {"other": 1, "field": good})
    assert not allows(schema, {"other": "a", "field": good})
    assert [value for value in bad if allows(schema, {"field": value})] == []


def random_schema(dice, depth):
    """Real keywords, with values that are often of the wrong kind."""

    def inner():
        return random_schema(dice, depth - 1) if depth else dice.choice([True, False, {}, INTEGER])

    makers = {
        "type": lambda: dice.choice(["object", "array", "string", "integer", "dict", ["null", "number"]]),
        "properties": lambda: {key: inner() for key in dice.sample(["a", "b", "", "\n/"], 2)},
        "patternProperties": lambda: {dice.choice(["^a", "(?!b)"]): inner()},
        "required": lambda: dice.sample("abc", 2),
        "$ref": lambda: dice.choice(["#", "#/properties/a", "#/nowhere"]),
        "enum": lambda: dice.sample(VALUES, dice.randrange(3)),
        "pattern": lambda: dice.choice(["^a$", "(", r"\1"]),
    }
    makers |= dict.fromkeys(["items", "additionalProperties", "propertyNames", "not"], inner)
    makers |= dict.fromkeys(["anyOf", "oneOf", "allOf", "prefixItems"], lambda: [inner(), inner()])
    makers |= dict.fromkeys(["minItems", "maxItems", "maxProperties", "minimum"], lambda: dice.randrange(3))
    keywords = dice.sample(list(makers), dice.randrange(4))
    return {key: dice.choice(VALUES) if dice.random() < 0.1 else makers[key]() for key in keywords}


def test_no_schema_of_a_field_gets_the_chat_refused_or_frees_another_field(allows):
    dice = random.Random(0)
    for _ in range(200):
        schema = {"properties": {"a": random_schema(dice, depth=3), "other": INTEGER}}
        assert allows(schema, {"other": 1}), schema
        assert not allows(schema, {"other": "a"}), schema
