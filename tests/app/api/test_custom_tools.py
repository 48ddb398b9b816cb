"""Custom tools on chat completions, through the SDK."""

import openai
import pytest

from tests.support.models import engine_for
from tests.support.puppets import last_prompt, record_requests, script
from tests.support.serving import serving, user
from tests.support.tool_models import TOOLS, hermes_call, tool_model

RUN = {"type": "custom", "custom": {"name": "run", "description": "Runs code"}}
CODE = 'print("é")\n'
CALLS = hermes_call("run", r'{"input": "print(\"é\")\n"}') + hermes_call("clock", "{}")


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    engine = engine_for(tool_model(tmp_path_factory.mktemp("custom"), "hermes"))
    requests = record_requests(engine)
    with serving(engine) as client, openai.OpenAI(base_url=f"{client.url}/v1", api_key="a") as sdk:

        def ask(text, **fields):
            script(engine, text)
            defaults = {"model": "", "messages": user("Hi"), "temperature": 0, "max_tokens": 200}
            return sdk.chat.completions.create(**defaults | fields)

        yield ask, lambda: last_prompt(engine, requests)


def test_a_call_comes_back_as_raw_text_and_can_be_sent_again(served):
    ask, prompt = served
    message = ask(CALLS, tools=[RUN, *TOOLS]).choices[0].message
    custom, function = message.tool_calls
    assert (custom.type, custom.custom.name, custom.custom.input) == ("custom", "run", CODE)
    assert (function.type, function.function.name) == ("function", "clock")
    result = {"role": "tool", "tool_call_id": custom.id, "content": "é"}
    ask("Done", messages=[*user("Hi"), message, result], tools=[RUN, *TOOLS])
    assert r'{"name": "run", "arguments": {"input": "print(\"é\")\n"}}' in prompt()


def test_a_call_is_streamed_as_raw_text(served):
    chunks = served[0](CALLS, tools=[RUN, *TOOLS], stream=True)
    deltas = [
        call.to_dict(warnings=False) for chunk in chunks for call in chunk.choices[0].delta.tool_calls or ()
    ]
    assert (deltas[0]["type"], deltas[0]["custom"]["name"]) == ("custom", "run")
    assert "".join(delta["custom"]["input"] for delta in deltas if delta["index"] == 0) == CODE
    assert "".join(delta["function"]["arguments"] for delta in deltas if delta["index"] == 1) == "{}"


def test_a_named_tool_is_held_to_its_grammar(served):
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "yes|no"}}
    tool = {"type": "custom", "custom": {"name": "vote", "format": grammar}}
    named = {"type": "custom", "custom": {"name": "vote"}}
    reply = served[0]("Hello", tools=[tool, RUN], tool_choice=named, reasoning_effort="none")
    [call] = reply.choices[0].message.tool_calls
    assert (call.custom.name, call.custom.input in ("yes", "no")) == ("vote", True)
