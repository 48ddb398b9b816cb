import json

import openai
import pytest
import torch

from tests.support.checkpoints import save_checkpoint, sentencepiece_processor, write_tokenizer
from tests.support.home_made import Config, NanoGpt
from tests.support.models import byte_level_tokenizer, engine_for, random_model, random_tokens, save_model
from tests.support.serving import events_in, serving

ROUTE = "/v1/completions"


def complete(client, prompt, **fields):
    return client.post(ROUTE, json={"prompt": prompt, "temperature": 0} | fields).raise_for_status().json()


def test_text_tokens_and_batches_give_the_same_choices(client):
    texts, fields = (
        ["The first", "And é🦊 the second"],
        {"n": 2, "temperature": 1, "seed": 3, "ignore_eos": True},
    )
    ids = [byte_level_tokenizer().encode(text).ids for text in texts]
    alone = [choice["text"] for text in texts for choice in complete(client, text, **fields)["choices"]]
    for prompt in (texts, ids):
        reply = complete(client, prompt, **fields)
        assert [(each["index"], each["text"]) for each in reply["choices"]] == list(enumerate(alone))
        assert reply["usage"]["prompt_tokens"] == sum(map(len, ids))
        assert reply["usage"]["completion_tokens"] == 4 * 16
    assert complete(client, ids[1], echo=True, **fields)["choices"][0]["text"] == texts[1] + alone[2]


@pytest.mark.parametrize("echo", [False, True])
def test_a_stream_adds_up_to_the_whole_reply(client, echo):
    body = {"prompt": ["One é", "Two"], "n": 2, "seed": 1, "temperature": 1, "logprobs": 2, "echo": echo}
    whole = complete(client, **body)
    chunks = events_in(
        client.post(ROUTE, json=body | {"stream": True, "stream_options": {"include_usage": True}}).text
    )
    assert chunks[-1]["usage"]["total_tokens"] == whole["usage"]["total_tokens"]
    for choice in whole["choices"]:
        own = [each for chunk in chunks for each in chunk["choices"] if each["index"] == choice["index"]]
        assert "".join(each["text"] for each in own) == choice["text"]
        assert [each["finish_reason"] for each in own if each["finish_reason"]] == [choice["finish_reason"]]
        for key, values in choice["logprobs"].items():
            assert [value for each in own for value in each["logprobs"][key]] == values


@pytest.mark.parametrize(("family", "max_tokens"), [("llama", 0), ("llama", 1), ("gemma2", 1)])
def test_echoed_logprobs_are_transformers_when_chunked_cached_or_preempted(tmp_path, family, max_tokens):
    model, prompts = random_model(family), [random_tokens(300), random_tokens(300)[:170], [5]]
    engine = engine_for(save_model(tmp_path, model), precision="float32", blocks=22)
    with serving(engine) as client:
        complete(client, prompts[0])
        reply = complete(
            client, prompts, echo=True, logprobs=1, max_tokens=max_tokens, n=2, logit_bias={2: 100}
        )
    assert reply["usage"]["completion_tokens"] == 6 * max_tokens
    for choice in reply["choices"]:
        ids = torch.tensor(prompts[choice["index"] // 2] + [2] * max_tokens)
        expected = model(ids[None]).logits[0, :-1].log_softmax(-1)
        first, *values = choice["logprobs"]["token_logprobs"]
        assert first is None
        assert values == pytest.approx(expected.gather(1, ids[1:, None])[:, 0].tolist(), abs=2e-3)
        best = [max(top.values()) for top in choice["logprobs"]["top_logprobs"][1:]]
        assert best == pytest.approx(expected.max(1).values.tolist(), abs=2e-3)


def test_a_text_gets_one_bos_and_offsets_point_at_its_tokens(tmp_path):
    with serving(engine_for(save_checkpoint(tmp_path, NanoGpt(Config()), "sentencepiece"))) as client:
        sdk = openai.OpenAI(base_url=f"{client.url}/v1", api_key="unused")
        for text in ("the list is", "<s>the list is"):
            reply = sdk.completions.create(model="ckpt.pt", prompt=text, echo=True, logprobs=0, max_tokens=0)
            choice = reply.choices[0]
            assert reply.usage.prompt_tokens == len(
                sentencepiece_processor().encode("the list is", add_bos=True)
            )
            assert choice.text == text
            for token, offset in list(zip(choice.logprobs.tokens, choice.logprobs.text_offset, strict=True))[
                2:
            ]:
                assert text[offset:].startswith(token)
        assert complete(client, "", max_tokens=1)["usage"]["prompt_tokens"] == 1


def test_a_character_that_the_model_lacks_is_named(tmp_path):
    write_tokenizer(tmp_path, "characters", "abc")
    with serving(engine_for(save_checkpoint(tmp_path, NanoGpt(Config()), None))) as client:
        assert set(complete(client, "cab")["choices"][0]["text"]) <= set("abc")
        refused = client.post(ROUTE, json={"prompt": "cabé"})
    assert (refused.status_code, "'é'" in refused.json()["error"]["message"]) == (400, True)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        *(
            ({"prompt": bad}, "prompt")
            for bad in ([], [[]], [403], [-1], [1, "a"], [2**70], {}, [5] * 1024, ["a"] * 1025)
        ),
        ({"suffix": "end"}, "suffix"),
        ({"best_of": 2}, "best_of"),
        ({"logprobs": 21}, "logprobs"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_requests_are_named(client, fields, param):
    refused = client.post(ROUTE, content=json.dumps({"prompt": "a", "stream": True} | fields))
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, param)


def test_the_same_prompt_twice_is_sampled_twice_unless_there_is_a_seed(client):
    def texts(**fields):
        body = {"prompt": ["Once", "Once"], "temperature": 1, "ignore_eos": True} | fields
        return {choice["text"] for choice in client.post("/v1/completions", json=body).json()["choices"]}

    assert len(texts()) == 2
    assert texts(seed=1) == texts(seed=1, prompt="Once")
