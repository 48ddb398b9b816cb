"""The real Granite 4.0 350M, served by a process that cannot import transformers."""

import json
import os

import pytest
import torch
import transformers

from tests.support.models import PROSE, all_logits, engine_for, mean_kl
from tests.support.serving import command, user

GRANITE = "ibm-granite/granite-4.0-350m"
WEATHER = {
    "name": "get_weather",
    "description": "The current weather in a city",
    "parameters": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
}


@pytest.fixture(scope="module")
def granite(tmp_path_factory):
    folder = tmp_path_factory.mktemp("site")
    (folder / "sitecustomize.py").write_text("import sys; sys.modules['transformers'] = None")
    with command(GRANITE, "--precision", "int8", env=os.environ | {"PYTHONPATH": str(folder)}) as client:
        yield client


def test_it_calls_a_tool_unforced_and_uses_the_result(granite):
    assert "int8 (native" in granite.banner
    messages = user("What is the weather in Oslo?")
    fields = {"tools": [{"type": "function", "function": WEATHER}], "max_tokens": 80}
    message = granite.reply(messages, **fields)["choices"][0]["message"]
    [call] = message["tool_calls"]
    assert (call["function"]["name"], json.loads(call["function"]["arguments"])) == (
        "get_weather",
        {"city": "Oslo"},
    )
    result = {"role": "tool", "tool_call_id": call["id"], "content": '{"celsius": 17}'}
    assert "17" in granite.text([*messages, message, result], **fields)


def test_a_constrained_answer_does_not_escape_into_reasoning(granite):
    """Its vocabulary reserves `<think>`, but it was never trained to reason."""
    question = user("Sentiment of: I loved it")
    assert "reasoning" not in granite.banner
    assert granite.text(question, guided_choice=["positive", "negative"], max_tokens=30) == "positive"
    assert granite.text(question, response_format={"type": "json_object"}, max_tokens=30).startswith("{")


def test_its_logits_stay_close_to_float32():
    messages = [*user("Explain this."), {"role": "assistant", "content": PROSE[30_000:32_000]}]
    tokens = transformers.AutoTokenizer.from_pretrained(GRANITE).apply_chat_template(messages)["input_ids"]
    oracle = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32)
    with torch.no_grad():
        expected = oracle(torch.tensor([tokens])).logits[0]
    divergence = mean_kl(expected, all_logits(engine_for(GRANITE), tokens))
    print(f"mean KL {divergence:.4f} over {len(tokens)} tokens")
    assert divergence <= 0.009  # about what llama.cpp's Q8_0 scheme gives this model
