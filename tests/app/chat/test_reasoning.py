import json

import pytest
from jsonschema import validate

from app.api.openai.request import BUDGET_FIELDS
from tests.support.models import engine_for
from tests.support.puppets import script
from tests.support.schemas import held_to
from tests.support.serving import CHAT, serving, user
from tests.support.tool_models import CITY, OSLO, OSLO_CALL, TOOLS, prompt_for, scripted, tool_model

pytestmark = pytest.mark.slow


@pytest.fixture(
    scope="module", params=[("hermes", True), ("hermes", False), ("opens", True), ("opens", False)], ids=str
)
def model(request, tmp_path_factory):
    """Whether the model or its template opens the block, and whether the markers are tokens."""
    folder = tool_model(tmp_path_factory.mktemp("thinker"), *request.param)
    with scripted(folder) as ask:
        opening = "" if request.param[0] == "opens" else "<think>\n"
        yield (
            lambda text, **fields: ask(opening + text, **fields),
            lambda text: len(engine_for(folder).model.tokenizer.encode(opening + text)),
        )


def reasoning_tokens(said):
    return said["reply"]["usage"]["completion_tokens_details"]["reasoning_tokens"]


def test_thinking_is_sent_and_counted_apart_and_stops_leave_it_alone(model):
    ask, count = model
    said = ask("Hm! So.\n</think>\n\nYes <think>! No", stop="!")
    assert (said["reasoning"], said["content"], said["finish"]) == ("Hm! So.", "Yes <think>", "stop")
    assert reasoning_tokens(said) == count("Hm! So.\n</think>")
    entries = said["reply"]["choices"][0]["logprobs"]["content"]
    assert "".join(entry["token"] for entry in entries) == said["content"]


def test_a_limit_within_the_thinking(model):
    said = model[0]("and so on, " * 20, max_tokens=20)
    assert (said["content"], said["finish"], reasoning_tokens(said)) == ("", "length", 20)


def test_schemas_and_tools_apply_to_the_answer_only(model):
    ask, _ = model
    said = ask(f"Not JSON.</think>\n\n{OSLO}", **held_to(CITY))
    assert (said["reasoning"], said["content"], said["finish"]) == ("Not JSON.", OSLO, "stop")
    mulled = OSLO_CALL.replace('"city"', "what")
    for choice in ("auto", "required"):
        said = ask(f"{mulled}</think>\n{OSLO_CALL}", tools=TOOLS, tool_choice=choice)
        assert (said["reasoning"], said["content"], said["calls"]) == (mulled, "", [("weather", OSLO)])


@pytest.mark.parametrize(("choice", "calls"), [("auto", 1), ("auto", 2), ("required", 1)])
@pytest.mark.parametrize("ending", ["", "\n", "\n</think>", "\n</think>\n\n"])
def test_calls_written_before_the_thinking_closes_are_returned(model, choice, calls, ending):
    said = model[0](
        "I will look.\n\n" + "\n".join([OSLO_CALL] * calls) + ending, tools=TOOLS, tool_choice=choice
    )
    assert (said["reasoning"], said["content"]) == ("I will look.", "")
    assert (said["calls"], said["finish"]) == ([("weather", OSLO)] * calls, "tool_calls")


def test_a_call_in_the_thinking_stays_there_if_an_answer_follows_or_the_limit_cuts_it(model):
    ask, count = model
    said = ask(f"Perhaps {OSLO_CALL}\n</think>\n\nNo need.", tools=TOOLS)
    assert (said["reasoning"], said["content"], said["calls"]) == (f"Perhaps {OSLO_CALL}", "No need.", [])
    said = ask(f"Perhaps {OSLO_CALL} or not", tools=TOOLS, max_tokens=count(f"Perhaps {OSLO_CALL}"))
    assert (said["reasoning"], said["calls"], said["finish"]) == (f"Perhaps {OSLO_CALL}", [], "length")


def test_an_invalid_call_in_the_thinking_is_not_returned(model):
    wrong = OSLO_CALL.replace('"city"', '"town"')
    said = model[0](f"So {wrong}", tools=TOOLS, max_tokens=120)
    assert said["reasoning"].startswith(f"So {wrong}")
    assert said["finish"] != "stop" or said["content"]
    assert all("town" not in arguments for _, arguments in said["calls"])


@pytest.mark.parametrize("fields", [{}, held_to(CITY)], ids=["free", "schema"])
def test_the_effort_bounds_the_thinking_and_an_answer_follows(model, fields):
    said = model[0]("🦊 on and on " * 40, reasoning_effort="minimal", max_tokens=900, **fields)
    assert 64 <= reasoning_tokens(said) <= 64 + 3 + len("\n</think>")
    assert said["content"]
    if fields:
        validate(json.loads(said["content"]), CITY)


@pytest.mark.parametrize(
    "off", [{"reasoning_effort": "none"}, {"chat_template_kwargs": {"enable_thinking": False}}]
)
def test_thinking_is_switched_off_even_if_the_template_does_not_listen(model, off):
    said = model[0]("I must think. " * 3, **off)
    assert (said["reasoning"], bool(said["content"])) == ("", True)


@pytest.mark.parametrize(
    "earlier",
    [
        {"content": "Yes", "reasoning_content": "Hm"},
        {"content": "Yes", "reasoning": "Hm"},
        {"content": "<think>\nHm\n</think>\n\nYes"},
    ],
)
def test_earlier_thinking_reaches_the_template_however_it_is_sent(tmp_path, earlier):
    _, text = prompt_for(
        tool_model(tmp_path, "hermes"), [*user("A"), {"role": "assistant", **earlier}, *user("B")]
    )
    assert text == "[user:A][assistant:<think>Hm</think>Yes][user:B]"


@pytest.fixture(scope="module")
def thinker(tmp_path_factory):
    """Asks a model that would think at length, and returns the whole reply's JSON."""
    engine = engine_for(tool_model(tmp_path_factory.mktemp("thinker"), "hermes"))
    with serving(engine) as client:

        def ask(route, fields):
            script(engine, "<think>" + "~" * 100 + "</think>Yes")
            body = {
                "messages": user("Hi"),
                "input": "Hi",
                "max_tokens": 120,
                "temperature": 0,
                "store": False,
            }
            return client.post(route, json=body | fields).raise_for_status().json()

        yield ask


def thought_in(reply):
    if "choices" in reply:
        return reply["choices"][0]["message"].get("reasoning_content", "")
    if "output" in reply:
        return "".join(item["content"][0]["text"] for item in reply["output"] if item["type"] == "reasoning")
    return "".join(block.get("thinking", "") for block in reply["content"])


@pytest.mark.parametrize("route", [CHAT, "/v1/responses", "/v1/messages"])
@pytest.mark.parametrize(
    ("fields", "tokens"),
    [
        *(({field: 11}, 10) for field in BUDGET_FIELDS),
        ({"reasoning": {"max_tokens": 11}}, 10),
        ({"thinking": {"type": "enabled", "budget_tokens": 11}}, 10),
        ({"chat_template_kwargs": {"thinking_budget": 11}}, 10),
        ({"custom_params": {"thinking_budget": 11}}, 10),
        ({"reasoning_budget": -1, "thinking_budget": 11, "reasoning_effort": "high"}, 10),
        ({"reasoning_budget": -1, "reasoning_effort": "minimal"}, 100),
        ({"reasoning": {"effort": "minimal"}}, 63),
        ({"think": True}, 100),
        ({"think": False}, 0),
        ({"enable_thinking": False}, 0),
        ({"thinking_token_budget": 0}, 0),
        ({"reasoning": {"enabled": False}}, 0),
        ({"thinking": {"type": "disabled"}}, 0),
        ({"thinking": {"type": "between_tools"}}, 0),
        ({"chat_template_kwargs": {"thinking": False}}, 0),
        ({"reasoning": {"enabled": True, "exclude": True}}, 0),
        ({"think": True, "include_reasoning": False}, 0),
    ],
    ids=str,
)
def test_each_spelling_of_a_budget_or_a_switch_is_honoured(thinker, route, fields, tokens):
    assert thought_in(thinker(route, fields)) == "~" * tokens
