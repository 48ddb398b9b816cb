import json
import re

import pytest
from pydantic import BaseModel

from tests.support.puppets import last_prompt, script
from tests.support.serving import events_in, user
from tests.support.tool_models import CITY

WEATHER = {"name": "weather", "input_schema": CITY, "strict": True}
CLOCK = {"name": "clock", "input_schema": {"type": "object"}, "defer_loading": True}
CALL = '<tool_call>{"name": "weather", "arguments": {"city": "Oslo"}}</tool_call>'
THOUGHT = "<think>\nHm, so.\n</think>\n\n"
ADAPTIVE = {"type": "adaptive"}


def kinds(message):
    return [block.type for block in message.content]


def test_a_text_ends_its_turn(puppet):
    message = puppet.says("Hi 🦊")
    assert (kinds(message), message.content[0].text, message.stop_reason) == (["text"], "Hi 🦊", "end_turn")
    assert (message.model, message._request_id[:4]) == (puppet.model, "req_")


def test_a_tool_round_trip_with_thinking(puppet):
    asked = {"tools": [WEATHER, CLOCK], "thinking": ADAPTIVE}
    first = puppet.says(f"{THOUGHT}Let me see.{CALL}", **asked)
    thought, text, call = first.content
    assert (thought.thinking, text.text, first.stop_reason) == ("Hm, so.", "Let me see.", "tool_use")
    assert (call.name, call.input) == ("weather", {"city": "Oslo"})

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "fog"}
    history = [*user("Hello"), {"role": "assistant", "content": first.content}, *user([result])]
    assert puppet.says("It is foggy.", messages=history, **asked).content[0].text == "It is foggy."
    turns = f"[user:Hello][assistant:<think>Hm, so.</think>Let me see.{CALL}][tool:fog]"
    assert last_prompt(puppet.engine, puppet.requests).endswith(turns)


def test_each_block_closes_before_the_next_opens(puppet):
    script(puppet.engine, f"{THOUGHT}So.{CALL}{CALL}")
    body = puppet.request(tools=[WEATHER], thinking=ADAPTIVE, stream=True, temperature=0)
    text = puppet.client.post("/v1/messages", json=body).text
    events = events_in(text)
    assert re.findall(r"^event: (\w+)", text, re.MULTILINE) == [event["type"] for event in events]
    steps = [f"{e['type'].removeprefix('content_block_')}{e.get('index', '')}" for e in events]
    blocks = "".join(f"start{index} (delta{index} )+stop{index} " for index in range(4))
    assert re.fullmatch(f"message_start {blocks}message_delta message_stop", " ".join(steps))
    assert events[steps.index("stop0") - 1]["delta"]["type"] == "signature_delta"


@pytest.mark.parametrize(
    ("choice", "said", "expected"),
    [
        ({"type": "auto"}, CALL * 2, ["tool_use", "tool_use"]),
        ({"type": "any", "disable_parallel_tool_use": True}, CALL * 2, ["tool_use"]),
        ({"type": "any", "disable_parallel_tool_use": True}, "No.", ["tool_use"]),
        ({"type": "tool", "name": "weather"}, "No.", ["tool_use"]),
        ({"type": "none"}, CALL, ["text"]),
    ],
)
def test_the_tool_choice_is_enforced(puppet, choice, said, expected):
    message = puppet.says(said, tools=[WEATHER], tool_choice=choice)
    assert kinds(message) == expected


def test_a_call_that_is_cut_off_has_no_input_and_says_so(puppet):
    script(puppet.engine, CALL)
    tokens = len(puppet.engine.model.tokenizer.encode(CALL[: CALL.index("lo")]))
    request = puppet.request(tools=[WEATHER], max_tokens=tokens)
    message = puppet.sdk.messages.create(**request)
    assert (message.stop_reason, message.content[0].input) == ("max_tokens", {})
    with puppet.sdk.messages.stream(**request) as stream:
        streamed = stream.get_final_message()
    assert (streamed.stop_reason, kinds(streamed)) == ("max_tokens", ["tool_use"])


@pytest.mark.parametrize(
    ("said", "text", "sequence"),
    [("One, two; three", "One, ", "two;"), ("One<|im_start|>two", "One", "<|im_start|>"), ("On", "On", None)],
)
def test_the_stop_sequence_that_matched_is_named(puppet, said, text, sequence):
    message = puppet.says(said, stop_sequences=["three", "two;", "<|im_start|>"])
    assert (message.content[0].text, message.stop_sequence) == (text, sequence)
    assert message.stop_reason == ("stop_sequence" if sequence else "end_turn")


def test_the_token_limit_and_the_window_are_told_apart(puppet):
    assert puppet.says("on and " * 9, max_tokens=5).stop_reason == "max_tokens"
    nearly_full = user("~" * (puppet.engine.model.context - 20))
    assert puppet.says("~" * 50, messages=nearly_full).stop_reason == "model_context_window_exceeded"


def test_the_thinking_budget_is_enforced_over_the_efforts(puppet):
    thinking = {"type": "enabled", "budget_tokens": 100}
    message = puppet.says("<think>" + "on and " * 90, thinking=thinking, output_config={"effort": "minimal"})
    assert kinds(message) == ["thinking", "text"]
    assert 100 <= message.usage.output_tokens_details.thinking_tokens <= 102


def test_the_effort_bounds_adaptive_thinking(puppet):
    message = puppet.says("<think>" + "on and " * 90, thinking=ADAPTIVE, output_config={"effort": "minimal"})
    assert 64 <= message.usage.output_tokens_details.thinking_tokens <= 66


@pytest.mark.parametrize(
    "fields", [{}, {"thinking": {"type": "disabled"}, "output_config": {"effort": "high"}}]
)
def test_thinking_is_off_unless_it_is_asked_for(puppet, fields):
    assert kinds(puppet.says(f"{THOUGHT}Hi", **fields)) == ["text"]


def test_omitted_thinking_comes_back_through_its_signature(puppet):
    thinking = ADAPTIVE | {"display": "omitted"}
    first = puppet.says(f"{THOUGHT}Hi", thinking=thinking)
    assert first.content[0].thinking == ""
    history = [*user("A"), {"role": "assistant", "content": first.content}, *user("B")]
    assert "<think>Hm, so.</think>Hi" in puppet.prompt_for(messages=history, thinking=thinking)


def test_the_sdks_parse_helper_gets_its_schema(puppet):
    class Verdict(BaseModel):
        good: bool

    script(puppet.engine, "Not JSON.")
    message = puppet.sdk.messages.parse(**puppet.request(output_format=Verdict))
    assert message.parsed_output.model_dump() == json.loads(message.content[0].text)


def test_the_count_is_the_usage_and_cached_tokens_are_left_out_of_the_input(puppet):
    prompt = {"messages": user("Count me. " * 20), "system": "Be exact.", "tools": [CLOCK]}
    count = puppet.sdk.messages.count_tokens(model=puppet.model, **prompt).input_tokens
    cold = puppet.sdk.messages.create(**puppet.request(max_tokens=0, **prompt))
    assert cold.usage.input_tokens + cold.usage.cache_read_input_tokens == count
    assert cold.usage.input_tokens > 100
    assert (cold.content, cold.usage.output_tokens, cold.stop_reason) == ([], 0, "max_tokens")

    start, *_, end, _ = puppet.sdk.messages.create(**puppet.request(max_tokens=2, stream=True, **prompt))
    for usage in (start.message.usage, end.usage):
        assert 0 < usage.input_tokens == count - usage.cache_read_input_tokens <= 16


def test_the_sdk_lists_the_model(puppet):
    [listed] = puppet.sdk.models.list()
    assert (listed.id, listed.max_input_tokens) == (puppet.model, puppet.engine.model.context)
    assert puppet.sdk.models.retrieve(puppet.model) == listed
