from contextlib import suppress

import pytest

from engine import Failed, PromptTooLong, Queued, QueueFull, Request, Sampling, Unavailable
from engine.backends.runner import Runner
from engine.core.choice import Choice
from engine.core.scheduler import Scheduler
from engine.core.spec_decode.ngram import NgramProposer
from engine.sampling.penalties import Penalties
from engine.sampling.state import SamplingPlan
from tests.support.models import Reply, engine_for, random_tokens
from tests.support.puppets import Gate, record_steps
from tests.support.serving import eventually


def test_choices_and_requests_that_arrive_together_prefill_their_prefix_once(tiny):
    engine, prompt = engine_for(tiny), random_tokens(321)
    steps = record_steps(engine)
    replies = [Reply(engine, prompt, choices=4, max_tokens=1), Reply(engine, [*prompt, 5], max_tokens=1)]
    with engine:
        for reply in replies:
            reply.wait()
    assert sum(len(span.tokens) for spans in steps for span in spans) == 320 + 4 * 1 + 2


def test_a_live_reply_gets_a_token_in_every_step_while_a_prompt_is_prefilled(tiny):
    engine = engine_for(tiny)
    steps = record_steps(engine)
    Reply(engine, [5], max_tokens=100, ignore_eos=True)
    long = Reply(engine, random_tokens(900), max_tokens=1)
    with engine:
        long.wait()
    prefilling = [spans for spans in steps if len(spans[-1].tokens) > 7]
    assert len(prefilling) > 3
    assert all(len(spans) == 2 and spans[0].num_sampled for spans in prefilling)


def test_the_queue_is_bounded_and_a_waiting_request_is_told(tiny):
    engine = engine_for(tiny, max_batch=1, max_queue=1)
    first, second = (Reply(engine, [5], max_tokens=2) for _ in range(2))
    with pytest.raises(QueueFull):
        Reply(engine, [5])
    with engine:
        assert Queued() not in first.wait().events
        assert second.wait().events.count(Queued()) == 1


def test_a_full_queue_still_takes_another_owners_share(tiny):
    engine = engine_for(tiny, max_batch=1, max_queue=3)

    def accepted(owner):
        with suppress(QueueFull):
            return bool(engine.submit(Request(prompts=[[5]], owner=owner), print))
        return False

    assert [sum(accepted(owner) for _ in range(9)) for owner in "aba"] == [4, 2, 0]


def test_a_reply_ends_at_the_window_and_a_prompt_must_leave_room(tiny):
    with engine_for(tiny, context=20) as engine:
        outputs = Reply(engine, [5] * 17, max_tokens=10**9, ignore_eos=True).outputs()
        assert [output.finish_reason for output in outputs] == [None, None, "length"]
        with pytest.raises(PromptTooLong):
            Reply(engine, [5] * 20)


def test_cancelling_frees_running_and_waiting_places_at_the_next_step(tiny):
    engine = engine_for(tiny, max_batch=2)
    gate = Gate(engine)
    replies = [Reply(engine, [5], choices=2, ignore_eos=True) for _ in range(3)]
    with engine:
        eventually(lambda: engine.stats()[:2] == (2, 1))
        for reply in replies:
            reply.job.cancel()
        gate.let(1)
        eventually(lambda: engine.stats()[:3] == (0, 0, 0))


def test_a_fault_in_one_request_fails_it_alone(tiny, monkeypatch):
    monkeypatch.setattr(Penalties, "shifts", lambda own, _: 1 / 0 if own._sampling.presence_penalty else None)
    engine = engine_for(tiny)
    faulty = Reply(engine, [5], choices=2, presence_penalty=1)
    deaf = engine.submit(Request(prompts=[[5]]), lambda _: 1 / 0)
    sound = Reply(engine, [5], max_tokens=9, ignore_eos=True)
    with engine:
        assert len(sound.tokens()) == 9
        assert isinstance(faulty.wait().events[-1], Failed)
        assert deaf.cancelled
        assert engine.stats()[:3] == (0, 0, 0)


@pytest.mark.parametrize(
    ("kind", "method", "is_faulty"),
    [
        (SamplingPlan, "__init__", lambda _, request, model: request.choices == 2),
        (Choice, "__init__", lambda _, job, index, *rest: job.request.choices == 2 and index == 0),
        (Choice, "__init__", lambda _, job, index, *rest: index == 1),
        (NgramProposer, "_draft", lambda _, choice, *rest: choice.job.request.choices == 2),
        (Choice, "append", lambda choice, _: choice.job.request.choices == 2),
    ],
    ids=["plan", "first choice", "later choice", "draft", "postprocess"],
)
def test_a_fault_at_any_stage_fails_its_own_request_once(tiny, monkeypatch, kind, method, is_faulty):
    original = getattr(kind, method)
    monkeypatch.setattr(kind, method, lambda *given: 1 / 0 if is_faulty(*given) else original(*given))
    engine, events = engine_for(tiny, max_batch=2), []
    engine.submit(
        Request(prompts=[[5, 6]], choices=2, sampling=Sampling(max_tokens=3, ignore_eos=True)), events.append
    )
    sound = Reply(engine, [5], max_tokens=20, ignore_eos=True)
    with engine:
        assert len(sound.tokens()) == 20
        assert (engine.healthy, engine.stats()[:3]) == (True, (0, 0, 0))
    assert [event for event in events if isinstance(event, Failed)] == events[-1:]


def test_a_prompt_that_breaks_the_model_fails_alone(tiny):
    prompts = [random_tokens(40, seed) for seed in range(3)]
    with engine_for(tiny) as engine:
        expected = [Reply(engine, prompt, seed=1, max_tokens=9).tokens() for prompt in prompts]
    engine = engine_for(tiny)
    forward = engine.runner.forward
    engine.runner.forward = lambda spans: (
        1 / 0 if any(s.sequence.tokens == prompts[1] for s in spans) else forward(spans)
    )
    first, faulty, last = (Reply(engine, prompt, seed=1, max_tokens=9) for prompt in prompts)
    with engine:
        assert [first.tokens(), last.tokens()] == expected[::2]
        assert isinstance(faulty.wait().events[-1], Failed)


def test_the_runner_is_told_of_every_sequence_that_ends_or_is_preempted(tiny, monkeypatch):
    released = []
    monkeypatch.setattr(Runner, "release", lambda _, sequence: released.append(sequence))
    engine = engine_for(tiny, blocks=4)
    reply = Reply(engine, [5], choices=2, max_tokens=60, ignore_eos=True)
    with engine:
        reply.wait()
    assert len(released) == 2 + engine.stats().preemptions > 2


def test_many_choices_starve_nobody(tiny):
    engine = engine_for(tiny, max_batch=4)
    greedy = [Reply(engine, [5], choices=100, max_tokens=10, ignore_eos=True) for _ in range(2)]
    modest = Reply(engine, [6], max_tokens=10, ignore_eos=True)
    with engine:
        assert modest.outputs()[-1].time < min(reply.outputs(choice=6)[-1].time for reply in greedy)


def test_a_failed_step_leaves_nothing_in_the_cache(tiny):
    prompt = random_tokens(40)
    with engine_for(tiny) as engine:
        expected = Reply(engine, prompt, temperature=0, max_tokens=9).tokens()
    with engine_for(tiny) as engine:
        forward, engine.runner.forward = engine.runner.forward, lambda _: 1 / 0
        assert isinstance(Reply(engine, prompt).wait().events[-1], Failed)
        engine.runner.forward = forward
        assert Reply(engine, prompt, temperature=0, max_tokens=9).tokens() == expected


def test_an_engine_that_dies_tells_its_requests(tiny, monkeypatch):
    monkeypatch.setattr(Scheduler, "schedule", None)
    with engine_for(tiny) as engine:
        assert isinstance(Reply(engine, [5]).wait().events[-1], Failed)
        assert not engine.healthy
        with pytest.raises(Unavailable):
            Reply(engine, [5])
