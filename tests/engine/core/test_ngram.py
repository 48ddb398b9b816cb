from engine.core.spec_decode.ngram import PromptLookup
from tests.support.models import Reply, engine_for, random_tokens
from tests.support.puppets import record_steps

TEXT = list(range(100, 200))


def test_a_longer_match_earns_a_longer_draft():
    def draft(quoted):
        return PromptLookup(TEXT, ()).draft([*TEXT, 5, *TEXT[:quoted]], limit=7, min_acceptance=0.3)

    assert draft(1) == []
    assert draft(4) == TEXT[4:5]
    assert draft(40) == TEXT[40:47]


def test_the_longest_match_beats_the_latest():
    tokens = [*TEXT, 5, *TEXT[48:50], 6, *TEXT[:50]]
    assert PromptLookup(TEXT, ()).draft(tokens, 3, 0.3) == TEXT[50:53]


def test_a_prediction_is_drafted_from_its_start_and_found_again_after_a_change():
    prompt = random_tokens(50)
    drafter = PromptLookup(prompt, TEXT)
    assert drafter.draft(prompt, 3, 0.3) == TEXT[:3]
    assert drafter.draft([*prompt, *TEXT[:9], 5, 6, *TEXT[30:40]], 2, 0.3) == TEXT[40:42]


def test_drafting_stops_while_drafts_miss_and_resumes_when_they_would_hit():
    tokens, drafter, lengths = [], PromptLookup([], ()), []
    for surprise in range(1000, 1020):
        tokens += TEXT[:8]
        lengths.append(len(drafter.draft(tokens, 7, 0.3)))
        tokens.append(surprise)
    assert lengths[1] > 0
    assert lengths[-10:] == [0] * 10
    tokens += TEXT
    drafts = [drafter.draft(tokens + TEXT[:end], 7, 0.3) for end in range(60)]
    assert drafts[-1] == TEXT[59:66]


def test_no_reply_waits_for_anothers_drafts(tiny):
    with engine_for(tiny) as engine:
        known = Reply(engine, [5], seed=1, max_tokens=40, ignore_eos=True).tokens()
    engine = engine_for(tiny)
    steps = record_steps(engine)
    replies = [
        Reply(engine, [5], seed=seed, max_tokens=40, ignore_eos=True, prediction=known) for seed in (1, 2)
    ]
    with engine:
        assert [len(reply.tokens()) for reply in replies] == [40, 40]
    assert all(len({span.num_sampled for span in spans}) == 1 for spans in steps)


def test_a_right_prediction_saves_steps_unless_the_batch_is_full(tiny):
    def run(choices, prediction):
        with engine_for(tiny) as engine:
            steps = record_steps(engine)
            fields = {"temperature": 0, "max_tokens": 65, "ignore_eos": True}
            return Reply(engine, random_tokens(40), choices, prediction=prediction, **fields).wait(), steps

    crowded, _ = run(8, ())
    alone, steps = run(1, crowded.tokens())
    assert (len(steps), sum(output.accepted for output in alone.outputs())) == (9, 56)
    assert max(span.num_sampled for spans in run(8, crowded.tokens())[1] for span in spans) == 1
