"""A model with random weights knows no JSON, so whatever it gets right is the grammar's doing."""

import json
import re
from urllib.parse import urlsplit

import pytest
from jsonschema import Draft202012Validator, validate

from app.chat.tools.grammar.exact_schemas import FORMATS
from tests.support.checkpoints import save_checkpoint, write_tokenizer
from tests.support.home_made import Config, NanoGpt
from tests.support.models import engine_for
from tests.support.schemas import held_to
from tests.support.serving import serving
from tests.support.tool_models import CITY, scripted

pytestmark = pytest.mark.slow
SAFE = 2**53
SHORT = {"type": "string", "maxLength": 6}
SCHEMAS = {
    "references": {
        "$defs": {"stop": CITY},
        "type": "object",
        "properties": {
            "stops": {"type": "array", "items": {"$ref": "#/$defs/stop"}, "minItems": 1, "maxItems": 2}
        },
        "required": ["stops"],
    },
    "choices": {"anyOf": [{"type": "null"}, {"enum": ["é🦊", "<|im_end|>", 'a"b']}, CITY]},
    "bounds": {"type": "integer", "minimum": -SAFE, "maximum": SAFE},
    "pattern": {"type": "string", "pattern": "^[A-Z]\\w{1,4}$"},
    "date": {"type": "string", "format": "date"},
    "annotations": SHORT | {"format": "path", "x-guidance": {"whitespace_pattern": "x"}},
    "merged": {
        "allOf": [{"properties": {"a": SHORT}, "required": ["a"], "type": "object"}, {"maxProperties": 1}]
    },
    "keywords as names": {
        "type": "object",
        "properties": {"format": SHORT, "pattern": SHORT},
        "required": ["format"],
    },
}


@pytest.mark.parametrize("name", SCHEMAS)
def test_replies_that_stop_are_valid(client, name):
    fields = held_to(SCHEMAS[name]) | {"temperature": 2, "n": 3, "max_tokens": 600, "ignore_eos": True}
    choices = [each for seed in range(4) for each in client.reply(**fields, seed=seed)["choices"]]
    for choice in choices:
        assert choice["finish_reason"] == "stop"
        value = json.loads(choice["message"]["content"])
        validate(value, SCHEMAS[name], format_checker=Draft202012Validator.FORMAT_CHECKER)


@pytest.mark.parametrize(
    "wanted",
    [
        {"type": "json_object", "schema": CITY},
        {"type": "json_object", "json_schema": {"schema": CITY}},
        {"type": "json_schema", "schema": CITY},
        {"type": "json_schema", "json_schema": CITY},
        {"type": "json_schema", "json_schema": CITY | {"name": "city", "strict": True}},
    ],
)
def test_a_schema_is_enforced_wherever_the_client_puts_it(client, wanted):
    fields = {"temperature": 1, "seed": 0}
    validate(json.loads(client.text(response_format=wanted, max_tokens=300, **fields)), CITY)
    response = client.post("/v1/responses", json={"input": "Hi", "text": {"format": wanted}} | fields)
    validate(json.loads(response.json()["output"][0]["content"][0]["text"]), CITY)


def test_two_different_schemas_are_refused(client):
    refused = client.chat(response_format={"type": "json_schema", "schema": SHORT, "json_schema": CITY})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "response_format")


def test_drafts_and_batch_mates_change_nothing(tiny, client):
    fields = held_to(SCHEMAS["references"]) | {"temperature": 1, "seed": 4, "max_tokens": 600}
    with serving(engine_for(tiny, draft_tokens=0)) as undrafted:
        expected = undrafted.text(**fields)
    drafted = client.reply(**fields, prediction={"content": expected[:30] + "} no JSON"})
    assert drafted["choices"][0]["message"]["content"] == expected == client.text(**fields, n=5)
    assert drafted["usage"]["completion_tokens_details"]["accepted_prediction_tokens"] > 0


def test_padding_and_unlisted_keys_are_bounded_and_a_stop_that_cuts_is_length(tiny):
    with scripted(tiny) as ask:
        assert not re.search(r"\s{18}", ask("{" + " \n" * 200, **held_to(CITY))["content"])
        assert "more" not in json.loads(ask('{"city": "a", "more": 1}', **held_to(CITY))["content"])
        assert ask('{"city": "a"}', stop="}", **held_to(CITY))["finish"] == "length"
        assert ask('{"a": [1]} and', response_format={"type": "json_object"})["content"] == '{"a": [1]}'


@pytest.mark.parametrize("tokenizer", ["sentencepiece", "characters"])
def test_other_tokenizers(tmp_path, tokenizer):
    write_tokenizer(tmp_path, tokenizer, [chr(code) for code in range(10, 127)])
    with serving(engine_for(save_checkpoint(tmp_path, NanoGpt(Config(block_size=256)), None))) as client:
        for choice in client.reply(**held_to(CITY), temperature=1, seed=0, n=6, max_tokens=200)["choices"]:
            validate(json.loads(choice["message"]["content"]), CITY)


@pytest.mark.parametrize("name", FORMATS)
def test_the_library_knows_each_format(client, name):
    assert client.text(**held_to({"type": "string", "format": name})).startswith('"')


def is_uri_reference(text):
    return text.isascii() and re.fullmatch(r'(?:[^\x00-\x20"<>\\^`{|}%]|%[0-9A-Fa-f]{2})*', text)


def is_json_pointer(text):
    return text[:1] in ("", "/") and not re.search("~(?![01])", text)


@pytest.mark.parametrize(
    ("name", "fits"),
    [
        ("idn-email", lambda text: text.count("@") >= 1),
        ("idn-hostname", lambda text: re.fullmatch(r"[\w.-]+", text)),
        ("iri", lambda text: urlsplit(text).scheme),
        ("uri-reference", is_uri_reference),
        ("iri-reference", is_uri_reference),
        ("uri-template", lambda text: is_uri_reference(re.sub(r"\{[^{}]+\}", "", text))),
        ("json-pointer", is_json_pointer),
        ("relative-json-pointer", lambda text: re.fullmatch(r"\d+(#|/.*)?", text, re.DOTALL)),
    ],
)
def test_the_standards_other_formats_are_enforced_too(client, name, fits):
    schema = {"type": "string", "format": name, "pattern": "^.{0,12}$"}
    tool = {"name": "f", "strict": True, "parameters": {"properties": {"a": schema}, "required": ["a"]}}
    fields = {"temperature": 2, "seed": 0, "n": 8, "max_tokens": 200}
    for choice in client.reply(**held_to(schema), **fields)["choices"]:
        assert fits(json.loads(choice["message"]["content"]))
    for choice in client.reply(tools=[{"function": tool}], tool_choice="required", **fields)["choices"]:
        assert fits(json.loads(choice["message"]["tool_calls"][0]["function"]["arguments"])["a"])


def test_a_check_that_a_busy_machine_cannot_finish_is_a_429_and_passes_when_retried(client, monkeypatch):
    schema = held_to({"const": "busy"})
    with monkeypatch.context() as patch:
        patch.setattr("engine.sampling.grammar_trial.WALL_SECONDS", 0)
        assert client.chat(**schema).status_code == 429
    assert client.text(**schema) == '"busy"'


CHAIN = {
    "$ref": "#/$defs/0",
    "$defs": {str(i): {"allOf": [{"$ref": f"#/$defs/{i + 1}"}], "type": "object"} for i in range(5000)},
}


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"$ref": "#/$defs/missing"}, "/$defs/missing"),
        ({"$ref": "#"}, "no text fits"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        ({"type": "string", "format": "regex"}, "regex"),
        ({"type": "string", "pattern": "(?=a)"}, "look-around"),
        ({"type": "string", "minLength": 3, "maxLength": 1}, "minLength"),
        ({"type": "object", "properties": 3, "required": 1, "format": []}, "cannot be enforced"),
        ({"enum": ["a" * 600_000]}, "larger than 512 KiB"),
        (CHAIN, "too complex"),
        ({"allOf": [{"pattern": f"a{i}"} for i in range(300)]}, "too complex"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_schema_that_cannot_be_enforced_is_a_400(client, schema, cause):
    refused = client.chat(stream=True, **held_to(schema))
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "response_format")
    assert cause in refused.json()["error"]["message"]
