"""Ways to choose among a test's cases."""

import pytest


def also_quick(cases, *chosen):
    """The cases of a slow test, of which `make quick` runs the chosen ones."""
    assert set(chosen) <= set(cases)
    return [pytest.param(case, marks=pytest.mark.quick) if case in chosen else case for case in cases]


def pairwise_cases(most, fewer, fewest):
    """Triples in which any two values meet. No list may be longer than the one before it."""
    fewest = list(fewest)
    assert len(most) >= len(fewer) >= len(fewest)
    return [
        (first, second, fewest[(row + column) % len(fewest)])
        for row, first in enumerate(most)
        for column, second in enumerate(fewer)
    ]
