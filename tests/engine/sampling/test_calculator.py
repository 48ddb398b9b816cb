"""The calculator in mid-reply. The scripted model invents each result, as a real one would."""

import pytest

from tests.support.models import Reply, engine_for, random_tokens
from tests.support.nanochat import framed, ids_of, save_run
from tests.support.puppets import script

PROMPT = random_tokens(30)


def call(expression, result=None):
    text = f"<|python_start|>{expression}<|python_end|>"
    return text if result is None else f"{text}<|output_start|>{result}<|output_end|>"


INVENTED = f"So {call('6*7', 99)} and {call('1/4', '9.99')}."
CALCULATED = ids_of(f"So {call('6*7', 42)} and {call('1/4', 0.25)}.<|bos|>")


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return save_run(tmp_path_factory.mktemp("nanochat"), n_layer=2)


def reply_to(run, scripted, **fields):
    with script(engine_for(run), scripted) as engine:
        return Reply(engine, PROMPT, temperature=0, **fields).wait()


def test_results_are_forced_and_then_the_model_goes_on(run):
    reply = reply_to(run, INVENTED, choices=3)
    assert [reply.tokens(choice) for choice in range(3)] == [CALCULATED] * 3


def test_no_bias_changes_a_result(run):
    banned = dict.fromkeys(framed("output", "42"), -100.0)
    assert reply_to(run, call("6*7", 99), logit_bias=banned).tokens()[:-1] == ids_of(call("6*7", 42))


@pytest.mark.parametrize(
    "scripted",
    [
        call("1/0") + " so",
        call("") + " so",
        call("2**3") + " so",
        call("1+<|user_end|>1") + " so",
        call("1+" * 300 + "1") + " so",
        "1+1<|python_end|> so",
    ],
    ids=lambda text: text[:30],
)
def test_nothing_is_forced_after_an_expression_that_has_no_result(run, scripted):
    assert reply_to(run, scripted).tokens()[:-1] == ids_of(scripted)


def test_a_second_start_begins_the_expression_again(run):
    start = "<|python_start|>5+"
    assert reply_to(run, start + call("1+1", 9)).tokens()[:-1] == ids_of(start + call("1+1", 2))


def test_forced_tokens_count_towards_the_limit(run):
    limit = len(ids_of(call("6*7"))) + 2
    outputs = reply_to(run, call("6*7", 99), max_tokens=limit).outputs()
    assert ("".join(each.text for each in outputs), outputs[-1].finish_reason) == ("<<6*7=4", "length")


def test_a_result_is_its_own_draft(run):
    outputs = reply_to(run, call("1/3")).outputs()
    result = outputs[len(ids_of(call("1/3"))) :][: len(framed("output", str(1 / 3)))]
    assert [output.token for output in result] == framed("output", str(1 / 3))
    assert sum(output.accepted for output in result) > len(result) / 2


def test_a_draft_cannot_slip_in_another_result(run):
    assert reply_to(run, INVENTED, prediction=ids_of(INVENTED)).tokens() == CALCULATED


def test_batching_drafts_and_preemption_change_no_bit(run):
    prompts = [random_tokens(length, seed=length) for length in (20, 90, 100, 110)]

    def ask(engine, prompt):
        return Reply(engine, prompt, top_logprobs=2, seed=1)

    with script(engine_for(run, draft_tokens=0), INVENTED * 4) as engine:
        expected = [ask(engine, prompt).bits() for prompt in prompts]
    assert [token for token, _ in expected[0]] == CALCULATED[:-1] * 4 + CALCULATED[-1:]

    engine = script(engine_for(run, blocks=24), INVENTED * 4)
    replies = [ask(engine, prompt) for prompt in prompts]
    with engine:
        assert [reply.bits() for reply in replies] == expected
        assert engine.stats().preemptions > 0
