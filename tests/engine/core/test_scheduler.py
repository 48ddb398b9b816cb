"""Drives the scheduler with a pretend KV store, whose slots hold the prefix that they were computed from.

Its recurrent states are likewise the tokens that they have seen.
"""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.cache.blocks import BlockPool
from engine.cache.manager import CacheManager
from engine.cache.parts import FullBlocks, WindowBlocks
from engine.cache.states import RecurrentStates
from engine.core.scheduler import MIN_TOKENS, Pacer, Scheduler
from engine.sequence import EMPTY_STATE, Sequence

MAX_CHUNK = 48
END_TOKEN = 2

# Few kinds of long runs, so that prefixes are often shared.
prompts = st.lists(st.sampled_from([[0] * 16, [1] * 9, [2]]), min_size=1, max_size=4).map(
    lambda runs: [token for run in runs for token in run]
)
actions = st.one_of(
    st.tuples(st.just("add"), st.tuples(prompts, st.integers(1, 32), st.sampled_from("aab"))),
    st.tuples(st.just("step"), st.integers(1, 40)),
    st.tuples(st.just("cancel"), st.integers(0, 9)),
)


class World:
    def __init__(self, blocks, max_batch, window=None, states=None):
        self.parts = [FullBlocks(BlockPool(blocks))]
        if window:
            self.parts.append(
                WindowBlocks(BlockPool(WindowBlocks.most_held(window, MAX_CHUNK)), window, MAX_CHUNK)
            )
        if states:
            self.parts.append(RecurrentStates(BlockPool(states), self.parts[0].pool, frozenset({END_TOKEN})))
        self.scheduler = Scheduler(CacheManager(self.parts), max_batch)
        self.window = window
        self.slots, self.window_slots, self.states, self.lengths = {}, {}, {EMPTY_STATE: []}, {}

    def add(self, request):
        prompt, reply_length, *owner = request
        sequence = Sequence(prompt, "", *owner)
        self.lengths[sequence] = len(prompt) + reply_length
        self.scheduler.add(sequence)
        return sequence

    def cancel(self, index):
        if index < len(self.lengths):
            self.end(list(self.lengths)[index])

    def end(self, sequence):
        self.scheduler.finish(sequence)
        del self.lengths[sequence]

    def add_draft(self, sequence, span, length):
        """Right, but for every fifth position."""
        positions = range(len(sequence.tokens), len(sequence.tokens) + length)
        return self.scheduler.add_draft(span, [at % 2 if at % 5 else 9 for at in positions])

    def generate(self, sequence, draft):
        sequence.tokens.append(len(sequence.tokens) % 2)
        if len(sequence.tokens) == self.lengths[sequence]:
            self.end(sequence)
        elif draft[:1] == sequence.tokens[-1:]:
            self.scheduler.accept_draft_token(sequence)
            self.generate(sequence, draft[1:])

    def step(self, budget):
        decoding = [sequence for sequence in self.scheduler.running if sequence.num_pending_tokens == 1]
        plan = [(span.sequence, span) for span in self.scheduler.schedule(budget)]
        assert plan or not self.lengths
        assert len(plan) <= self.scheduler.max_batch
        assert all(span.tokens for _, span in plan)
        assert sum(len(span.tokens) for _, span in plan) <= budget + self.scheduler.max_batch
        assert all(s in dict(plan) or s in self.scheduler.waiting.of(s.owner) for s in decoding)
        plan = [(s, self.add_draft(s, span, budget % 4) if s in decoding else span) for s, span in plan]
        for sequence, span in plan:
            self.store(span, sequence.tokens[: span.start] + span.tokens)
        for sequence, span in plan:
            for at in range(sequence.num_computed_tokens):
                assert self.slots[span.block_table[at // 16], at % 16] == sequence.tokens[: at + 1]
                if self.window and at > span.start - self.window:
                    assert (
                        self.window_slots[span.window_block_table[at // 16], at % 16]
                        == sequence.tokens[: at + 1]
                    )
            if span.num_sampled:
                self.generate(sequence, span.tokens[len(span.tokens) - span.num_sampled + 1 :])
        assert self.parts[0].pool.held == len({b for s in self.scheduler.running for b in s.block_table})
        return plan

    def store(self, span, tokens):
        for row, at in enumerate(range(span.start, span.end)):
            self.slots[span.block_table[at // 16], at % 16] = tokens[: at + 1]
            if self.window:
                self.window_slots[span.window_block_table[at // 16], at % 16] = tokens[: at + 1]
            if span.states:
                assert self.states[span.states[row]] == tokens[:at]
                self.states[span.states[row + 1]] = tokens[: at + 1]

    def serve(self, prompt, reply_length=1):
        """Runs one request to its end. Returns the tokens that it found cached, and all its tokens."""
        sequence = self.add((prompt, reply_length))
        [(_, first_span)] = self.step(40)
        while self.lengths:
            self.step(40)
        return first_span.start, sequence.tokens


@given(
    st.integers(6, 14),
    st.integers(1, 5),
    st.sampled_from([None, 1, 17, 30]),
    st.sampled_from([None, 2, 3, 5, 20]),
    st.lists(actions, min_size=8, max_size=50),
)
@settings(max_examples=300)
def test_every_sequence_reads_its_own_prefix_and_ends(blocks, max_batch, window, states, history):
    world = World(blocks, max_batch, window, states)
    for name, argument in history:
        getattr(world, name)(argument)
    for _ in range(5000):
        if world.lengths:
            world.step(20)
    assert not world.lengths
    for part in world.parts:
        assert sorted(part.pool.take(part.pool.size)) == list(range(part.pool.size))


def test_a_long_sequence_holds_only_its_window():
    world = World(blocks=100, max_batch=1, window=30)
    _, tokens = world.serve([0] * 900, reply_length=100)
    assert (world.parts[1].pool.size, world.scheduler.preemptions) == (6, 0)
    assert world.serve([*tokens, 5])[0] == 992


SYSTEM = [7] * 100 + [END_TOKEN]
QUESTION = [8] * 150 + [END_TOKEN]
REPLY_OPENING = [3, 4, 5, 6]


@pytest.mark.parametrize(
    ("next_prompt", "cached"),
    [
        (lambda _: SYSTEM + QUESTION + REPLY_OPENING, 240),
        (lambda whole: [*whole, 9], 352),
        (lambda whole: SYSTEM + QUESTION + whole[-50:], 240),
        (lambda _: SYSTEM + [9] * 50, 96),
    ],
    ids=["again", "next turn", "last turn rewritten", "same system prompt"],
)
def test_a_snapshot_waits_where_the_next_prompt_parts(next_prompt, cached):
    world = World(blocks=1000, max_batch=1, states=8)
    _, whole = world.serve(SYSTEM + QUESTION + REPLY_OPENING, reply_length=100)
    assert world.serve(next_prompt(whole))[0] == cached


def test_a_prefix_with_no_landmark_gets_a_snapshot_once_two_prompts_have_shared_it():
    world = World(blocks=1000, max_batch=1, states=20)
    assert [world.serve([7] * 100 + [tail] * 100)[0] for tail in (3, 4, 5)] == [0, 0, 96]


def test_a_long_reply_does_not_flush_the_other_snapshots():
    world = World(blocks=1000, max_batch=1, states=8)
    world.serve(SYSTEM + QUESTION)
    world.serve([9], reply_length=400)
    assert world.serve(SYSTEM + QUESTION)[0] == 240


def test_choices_start_from_a_snapshot_of_the_same_step():
    world = World(blocks=1000, max_batch=4, states=8)
    for _ in range(3):
        world.add(([7] * 35, 5))
    assert [span.start for _, span in world.step(45)] == [0, 32, 32]


def test_the_newest_sequence_is_the_one_preempted():
    world = World(blocks=2, max_batch=2)
    world.add(([0] * 16, 5))
    world.add(([1] * 10, 5))
    older, newer = world.lengths
    world.step(40)
    world.step(40)
    assert (world.scheduler.running, list(world.scheduler.waiting.of(""))) == ([older], [newer])


@pytest.mark.parametrize(("length", "steps"), [(20, 1), (500, 5)])
@pytest.mark.parametrize("owner", ["same", "other"])
def test_a_shorter_prompt_is_prefilled_beside_a_long_one_and_its_choices(owner, length, steps):
    world = World(blocks=1000, max_batch=32)
    long, *_ = [world.add(([0] * 3000, 1, "same")) for _ in range(16)]
    world.step(200)
    short = world.add(([1] * length, 5, owner))
    for _ in range(steps):
        world.step(200)
    assert len(short.tokens) == length + 1
    assert long.num_computed_tokens == 200 * (1 + steps) - length


def test_short_prompts_never_starve_a_long_one():
    world = World(blocks=1000, max_batch=32)
    long = world.add(([0] * 1000, 1))
    for number in range(20):
        for copy in range(5):
            world.add(([number + 2, copy] * 20, 1))
        world.step(100)
    assert long not in world.lengths


@pytest.mark.parametrize(("blocks", "max_batch"), [(100, 8), (8, 100)], ids=["batch", "cache"])
def test_owners_share_what_is_scarce_equally(blocks, max_batch):
    world = World(blocks, max_batch)
    for owner in "ab":
        for _ in range(20):
            world.add(([0, 1], 14, owner))
        for _ in range(5):
            world.step(100)
    assert sorted(sequence.owner for sequence in world.scheduler.running) == list("aaaabbbb")


def test_owners_take_turns_in_a_batch_of_one():
    world = World(blocks=100, max_batch=1)
    for owner in "aaabb":
        world.add(([0, 1], 1, owner))
    order = []
    while world.lengths:
        before = set(world.lengths)
        world.step(100)
        order += [sequence.owner for sequence in before - world.lengths.keys()]
    assert order == list("ababa")


def test_prefill_chunks_shrink_on_a_slow_machine_only_while_a_sequence_is_decoding():
    pacer = Pacer(max_tokens=240)
    pacer.record(240, seconds=0.4)
    assert (pacer.prefill_budget(decoding=1), pacer.prefill_budget(decoding=0)) == (60, 240)
    pacer.record(60, seconds=100)
    assert (pacer.prefill_budget(decoding=1), pacer.prefill_budget(decoding=10)) == (MIN_TOKENS, 30)
