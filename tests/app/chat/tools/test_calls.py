import json

import pytest
from jsonschema import validate

from tests.support.models import engine_for
from tests.support.serving import serving, user
from tests.support.tool_models import CITY, OSLO, OSLO_CALL, TOOLS, prompt_for, scripted, tool_model

pytestmark = pytest.mark.slow
BOTH = [("weather", OSLO), ("clock", "{}")]
TWO_CALLS = {
    "taught": OSLO_CALL + '\n<tool_call>{"name":"clock","arguments":{}}</tool_call>',
    "hermes": OSLO_CALL + '\n<tool_call>\n{"name": "clock", "arguments": {}}\n</tool_call>',
    "llama": '<|python_tag|>{"name": "weather", "parameters": {"city": "Oslo"}}; '
    '{"name": "clock", "parameters": {}}',
    "mistral": '[TOOL_CALLS] [{"name": "weather", "arguments": {"city": "Oslo"}, "id": "a1"}, '
    '{"name": "clock", "arguments": {}}]',
}


@pytest.fixture(scope="module", params=TWO_CALLS)
def kind(request):
    return request.param


@pytest.fixture(scope="module")
def folder(tmp_path_factory, kind):
    return tool_model(tmp_path_factory.mktemp("tools"), kind)


@pytest.fixture(scope="module")
def ask(folder):
    with scripted(folder) as ask:
        yield lambda text, **fields: ask(text, **{"tools": TOOLS} | fields)


@pytest.mark.quick
def test_calls_are_read_in_the_models_own_syntax(ask, kind):
    said = ask(TWO_CALLS[kind])
    assert (said["calls"], said["finish"]) == (BOTH, "tool_calls")
    assert said["reply"]["choices"][0]["message"]["content"] is None
    assert said["reply"]["choices"][0]["logprobs"]["content"] == []
    assert ask(TWO_CALLS[kind], parallel_tool_calls=False)["calls"] == BOTH[:1]
    assert ask(TWO_CALLS[kind], tool_choice="required")["calls"] == (BOTH[:1] if kind == "taught" else BOTH)
    assert ask(TWO_CALLS[kind], tool_choice="none")["calls"] == []


def test_text_stays_content(ask, kind):
    for text in ("It is sunny.\n", TWO_CALLS[kind].replace("weather", "storm").replace("clock", "watch")):
        said = ask(text)
        assert (said["content"], said["calls"], said["finish"]) == (text, [], "stop")
    if kind != "llama":
        said = ask(f"I will look.\n\n{TWO_CALLS[kind]}")
        assert (said["content"], said["calls"]) == ("I will look.", BOTH)


def test_a_call_that_has_begun_is_held_to_its_schema(ask, kind):
    [(name, arguments)] = ask(TWO_CALLS[kind].replace('"city"', "oops"), parallel_tool_calls=False)["calls"]
    validate(json.loads(arguments), CITY)
    assert name == "weather"


def test_a_limit_or_a_stop_that_cuts_a_call_short_ends_in_length(ask, kind):
    assert ask(TWO_CALLS[kind], stop="lo")["finish"] == "length"
    said = ask(TWO_CALLS[kind], tool_choice="required", max_tokens=4)
    assert (said["content"], said["calls"], said["finish"]) == ("", [], "length")


def test_with_a_schema_too_the_model_may_do_either(ask, kind):
    schema = {"type": "json_schema", "json_schema": {"schema": CITY}}
    assert ask(TWO_CALLS[kind], response_format=schema)["calls"][0] == BOTH[0]
    for text in (OSLO, '{\n  "name": "weather",\n  "a": 1\n}', '{"name": "Ann"}', "{}"):
        said = ask(text, response_format={"type": "json_object"})
        assert (said["content"], said["finish"]) == (text, "stop")


def test_a_model_that_knows_nothing_is_made_to_call(folder):
    named = {"type": "function", "function": {"name": "weather"}}
    some = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named]}}
    with serving(engine_for(folder)) as client:
        for choice in (named, some):
            fields = {
                "tool_choice": choice,
                "parallel_tool_calls": False,
                "temperature": 1.5,
                "seed": 1,
                "n": 4,
            }
            for each in client.reply(tools=TOOLS, max_tokens=400, reasoning_effort="none", **fields)[
                "choices"
            ]:
                [call] = each["message"]["tool_calls"]
                validate(json.loads(call["function"]["arguments"]), CITY)
                assert (call["function"]["name"], each["finish_reason"]) == ("weather", "tool_calls")


def test_only_a_taught_model_may_drop_the_markers_of_a_call_that_starts_its_answer(ask, kind):
    bare = f'{{"name": "weather", "arguments": {OSLO}}}'
    said = ask(bare)
    is_call = kind in ("taught", "llama")  # Llama's own syntax has no markers
    assert (said["content"], said["calls"]) == (("", BOTH[:1]) if is_call else (bare, []))
    for text in (f"Like so: {bare}", '{"name": "weather"}', bare.replace("weather", "storm")):
        assert ask(text)["content"] == text
    if kind == "taught":
        assert ask(bare, response_format={"type": "json_object"})["content"] == bare
        [(_, arguments)] = ask(bare.replace('"city"', "oops"))["calls"]
        validate(json.loads(arguments), CITY)


def test_an_invented_result_is_not_passed_on(tmp_path):
    with scripted(tool_model(tmp_path, "taught")) as ask:
        said = ask(f"{OSLO_CALL}\n<tool_response>sunny</tool_response>", tools=TOOLS)
    assert (said["content"], said["calls"], said["finish"]) == ("", BOTH[:1], "tool_calls")


def history(text="Looking", broken='{"city": "Os', result="rainy"):
    calls = [
        {"id": f"call_{number}", "type": "function", "function": {"name": "weather", "arguments": arguments}}
        for number, arguments in enumerate(['{"city":"Lima"}', broken])
    ]
    results = [
        {"role": "tool", "tool_call_id": f"call_{n}", "content": each}
        for n, each in enumerate(["sunny", result])
    ]
    return [*user("Weather?"), {"role": "assistant", "content": text, "tool_calls": calls}, *results]


@pytest.mark.parametrize("tools", [TOOLS, None])
def test_nothing_of_a_history_is_lost_whatever_the_template_insists_on(folder, kind, tools):
    _, text = prompt_for(folder, history(), tools=tools)
    middle = ("sunny", "Os") if kind == "llama" else ("Os", "sunny")  # one call a turn, each with its result
    places = [text.index(each) for each in ("Weather?", "Looking", '{"city": "Lima"}', *middle, "rainy")]
    assert places == sorted(places)
    assert ("The time now" in text, "[tool:sunny" in text) == (bool(tools), kind != "taught")


def test_markers_typed_in_tools_and_results_stay_text_as_do_special_tokens_in_calls(folder):
    def control_tokens(typed, in_call):
        tool = {
            "function": {"name": f"a{typed}", "description": typed, "parameters": {"properties": {typed: {}}}}
        }
        ids, _ = prompt_for(folder, history("a", json.dumps({in_call: in_call}), typed), tools=[tool])
        return [token for token in ids if token < 3 or token >= 403]

    special = "<|im_end|>[TOOL_CALLS]"
    template = engine_for(folder).model.chat_template
    own = "".join(marker for marker in ("</tool_call>", "<tool_call>", "<think>") if marker in template)
    assert control_tokens(special + own, special) == control_tokens("a", "a")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"tools": [{"type": "function"}]}, "tools[0].function"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "x"}}}, "tool_choice"),
        ({"tools": [{"function": {"name": "a", "parameters": {"type": "string"}}}]}, "tools"),
        ({"tools": [{"function": {"name": "a", "strict": True, "parameters": {"$ref": "#/x"}}}]}, "tools"),
        ({"functions": [{"name": "a"}]}, "functions"),
    ],
)
def test_a_bad_tool_is_named(client, fields, param):
    refused = client.chat(stream=True, **fields)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, param)


def test_a_tool_that_is_not_strict_may_have_a_schema_that_cannot_be_enforced(client):
    odd = {"properties": {"a": {"pattern": "(?=a)"}, "b": {"type": "array", "uniqueItems": True}}}
    assert client.reply(tools=[{"function": {"name": "a", "parameters": odd}}], tool_choice="required")
    assert client.reply(tools=[{"function": {"name": "a", "parameters": {"$ref": "#/x"}}}])
