"""The order of a load's notices, and which model gets them."""

from engine.loading.report import LoadReport, Stage, cache_with_notices, capture_notices, note


def test_notices_are_ordered_by_stage_and_kept_apart_by_model():
    report = LoadReport()
    with report.stage(Stage.TOKENIZER):
        note("tokenizer")
    with report.stage(Stage.SOURCE, 1):
        note("adapter")
    with report.stage(Stage.WEIGHTS):
        note("weights")
        with capture_notices():
            note("an attempt that was given up")
    note("outside the load")
    assert [report.notices(0), report.notices(1)] == [("weights", "tokenizer"), ("adapter",)]


def test_a_cached_read_tells_each_caller():
    reads = []
    read = cache_with_notices(lambda: reads.append(note("found")))
    with capture_notices() as notices:
        read()
        read()
    assert (len(reads), notices) == (1, ["found", "found"])
