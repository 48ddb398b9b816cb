import json
import re
import resource

import pytest

from app import limits
from tests.support.models import engine_for
from tests.support.serving import serving, user
from tests.support.tool_models import TOOLS, scripted, tool_model

FLAG = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
FLAG_TEXT = r'\{\s*"ok"\s*:\s*(true|false)\s*\}'
CHOICES = ["yes", "yes/no", 'né "🦊"\n', "a|b"]
ANY_CHOICE = "|".join(map(re.escape, CHOICES))
GBNF = 'root ::= "(" (root | [0-9]) ")"'
LARK = '?start: WORD "!"\nWORD: /[a-c]{3}/'


def chat(client, fields):
    return client.post("/v1/chat/completions", json={"messages": user("Hello")} | fields)


def completion(client, fields):
    return client.post("/v1/completions", json={"prompt": "Hello"} | fields)


def response(client, fields):
    return client.post("/v1/responses", json={"input": "Hello", "store": False} | fields)


def finished_text(reply):
    if "output" in reply:
        assert reply["status"] == "completed"
        return reply["output"][0]["content"][0]["text"]
    [choice] = reply["choices"]
    assert choice["finish_reason"] == "stop"
    return choice["message"]["content"] if "message" in choice else choice["text"]


@pytest.mark.parametrize("ask", [chat, completion, response])
@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"guided_choice": CHOICES}, ANY_CHOICE),
        ({"guided_regex": r"^\d{3}/[\d.]-[a-z]{2}$"}, r"[0-9]{3}/[0-9.]-[a-z]{2}"),
        ({"guided_json": FLAG}, FLAG_TEXT),
        ({"guided_json": json.dumps(FLAG)}, FLAG_TEXT),
        ({"guided_grammar": GBNF}, r"\(+[0-9]\)+"),
        ({"guided_grammar": LARK}, "[a-c]{3}!"),
        ({"structured_outputs": {"choice": CHOICES}}, ANY_CHOICE),
        ({"structured_outputs": {"regex": " [xy]{4}"}}, " [xy]{4}"),
        ({"structured_outputs": {"json": FLAG, "json_object": False}}, FLAG_TEXT),
        ({"structured_outputs": {"grammar": LARK}}, "[a-c]{3}!"),
        ({"grammar": 'root ::= [a-c]{2} "."'}, r"[a-c]{2}\."),
        ({"json_schema": FLAG, "grammar": ""}, FLAG_TEXT),
    ],
    ids=str,
)
def test_a_random_model_is_held_to_each_spelling(client, ask, fields, pattern):
    for seed in range(3):
        reply = ask(client, fields | {"seed": seed, "max_tokens": 200}).raise_for_status().json()
        assert re.fullmatch(pattern, finished_text(reply))


@pytest.mark.parametrize(
    "fields", [{"response_format": {"type": "json_object"}}, {"structured_outputs": {"json_object": True}}]
)
def test_a_completion_can_be_any_object(client, fields):
    [choice] = completion(client, fields | {"seed": 0}).json()["choices"]
    assert re.match(r'\{\s*["}]', choice["text"])


def test_a_completion_takes_a_response_format_and_is_not_whole_if_a_stop_cuts_it(client):
    fields = {"response_format": {"type": "json_schema", "json_schema": {"schema": FLAG}}, "max_tokens": 200}
    assert re.fullmatch(FLAG_TEXT, finished_text(completion(client, fields).json()))
    assert completion(client, fields | {"stop": "ok"}).json()["choices"][0]["finish_reason"] == "length"


@pytest.mark.parametrize("ask", [chat, completion, response])
@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_regex": "(a"}, "guided_regex"),
        ({"guided_regex": "a\\"}, "guided_regex"),
        ({"guided_regex": "a" * limits.SCHEMA_BYTES}, "guided_regex"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_json": '{"a":' * 100 + "1" + "}" * 100}, "guided_json"),
        ({"guided_json": {"not": {"type": "string"}}}, "guided_json"),
        ({"guided_grammar": "start: missing"}, "guided_grammar"),
        ({"grammar": "root ::= missing"}, "grammar"),
        ({"grammar": "root ::= [z-a]"}, "grammar"),
        ({"grammar": GBNF, "grammar_lazy": True}, "grammar_lazy"),
        ({"structured_outputs": {"regex": "(?=a)b"}}, "structured_outputs.regex"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"structured_outputs": {"choices": ["a"]}}, "structured_outputs"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, "guided_regex"),
        (
            {
                "guided_regex": "a",
                "response_format": {"type": "json_object"},
                "text": {"format": {"type": "json_object"}},
            },
            "guided_regex",
        ),
    ],
)
def test_a_bad_constraint_is_refused_by_its_name(client, ask, fields, param):
    refused = ask(client, fields)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, param)
    assert param in refused.json()["error"]["message"]


@pytest.mark.parametrize("options", ["", '%llguidance {"no_forcing": false}\n'])
def test_a_grammar_that_forces_a_huge_text_is_not_read_ahead(client, options):
    """Reading ahead through these 100 MB would take gigabytes of memory."""
    grammar = f'{options}start: /[ab]/ part{{10000}}\npart: "{"x" * 10_000}"'
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    assert re.fullmatch("[ab]x+", client.text(grammar=grammar, max_tokens=4))
    assert resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before < 200 << 10


def test_a_grammar_that_uses_up_its_time_fails_only_its_own_request(client, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("engine.sampling.grammar.MOST_SAVED_SECONDS", 1e-9)
        refused = client.chat(guided_regex="[a-z]{30}", max_tokens=30)
        assert refused.status_code == 400
        assert "too long for each token" in refused.json()["error"]["message"]
        assert client.text()
    assert client.text(guided_regex="[a-z]{30}")


def test_a_grammar_holds_the_answer_but_not_the_thinking_or_a_call(tmp_path):
    call = '<tool_call>{"name": "clock", "arguments": {}}</tool_call>'
    with scripted(tool_model(tmp_path, "hermes")) as ask:
        said = ask("<think>Hm.</think>Maybe", guided_choice=["yes", "no"])
        assert (said["reasoning"], said["content"] in ("yes", "no")) == ("Hm.", True)
        assert ask(call, guided_choice=["yes", "no"], tools=TOOLS)["calls"] == [("clock", "{}")]


def test_a_completion_spells_a_marker_that_its_grammar_asks_for(tmp_path):
    with serving(engine_for(tool_model(tmp_path, "hermes"))) as client:
        for seed in range(4):
            reply = completion(client, {"guided_choice": ["a</think>b"], "seed": seed}).json()
            assert finished_text(reply) == "a</think>b"
