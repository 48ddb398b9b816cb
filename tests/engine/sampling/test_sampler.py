import pytest
import torch

from engine import Request, Sampling
from engine.sampling.logits import apply_edits
from engine.sampling.penalties import BAN
from engine.sampling.state import SamplerState, SamplingPlan
from tests.support.models import VOCABULARY, Reply, all_logits, engine_for, random_model, save_model

PROMPT, REPLY = [0, 1], [2, 3, 2]


@pytest.fixture(scope="module")
def model(tiny):
    return engine_for(tiny).model


@pytest.mark.parametrize(
    ("sampling", "expected"),
    [
        ({"frequency_penalty": 1}, [4, -4, 2, -5]),
        ({"presence_penalty": 1}, [4, -4, 3, -5]),
        ({"repetition_penalty": 2}, [4, -4, 2, -8]),
        ({"repetition_penalty": 2, "repeat_last_n": -1}, [2, -8, 2, -8]),
        ({"repetition_penalty": 2, "repeat_last_n": 4}, [4, -8, 2, -8]),
        ({"repetition_penalty": 2, "repeat_last_n": 0}, [4, -4, 4, -4]),
        ({"logit_bias": {1: 10, 2: 1}, "presence_penalty": 2}, [4, 6, 3, -6]),
        ({"no_repeat_ngram_size": 1}, [4, -4, BAN + 4, BAN - 4]),
        ({"no_repeat_ngram_size": 2}, [4, -4, 4, BAN - 4]),
        ({"no_repeat_ngram_size": 3}, [4, -4, 4, -4]),
    ],
)
def test_penalties_count_the_reply_only_unless_told_otherwise(model, sampling, expected):
    request = Request(prompts=[PROMPT], sampling=Sampling(**sampling, ignore_eos=True))
    state = SamplerState(SamplingPlan(request, model), 0)
    for token in REPLY:
        state.advance(token)
    logits = torch.tensor([[4.0, -4, 4, -4]] * 2)
    apply_edits(logits, {1: state.edits()})
    assert logits.tolist() == [[4, -4, 4, -4], expected]


def test_logprobs_are_the_models_own(tiny):
    expected = all_logits(engine_for(tiny), [5, 6])[-1].log_softmax(0)
    with engine_for(tiny) as engine:
        reply = Reply(engine, [5, 6], top_logprobs=2, max_tokens=1, temperature=0.3, logit_bias={70: 100})
        [logprob] = reply.outputs()[0].logprobs
    assert (logprob.token, logprob.value) == (70, expected[70].item())
    assert [token for token, _ in logprob.top] == expected.topk(2).indices.tolist()


def test_ids_that_the_tokenizer_lacks_are_never_sampled(tmp_path):
    with engine_for(save_model(tmp_path, random_model(vocab_size=4000))) as engine:
        assert max(Reply(engine, [5], max_tokens=50, ignore_eos=True).tokens()) < VOCABULARY


def test_a_token_survives_when_all_are_banned(tiny):
    with engine_for(tiny) as engine:
        tokens = Reply(
            engine, [5], max_tokens=VOCABULARY + 9, ignore_eos=True, no_repeat_ngram_size=1
        ).tokens()
    assert (len(set(tokens[:VOCABULARY])), len(tokens)) == (VOCABULARY, VOCABULARY + 9)
