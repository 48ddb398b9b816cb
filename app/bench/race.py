"""Runs the rounds and sums them up."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise
from random import Random
from statistics import median

from msgspec import Struct

from app.bench.timing import Server
from app.bench.workloads import WORKLOADS, Outcome
from app.client import ClientError


class Percentiles(Struct):
    p50: float
    p99: float


class Result(Struct, omit_defaults=True):
    workload: str
    server: str
    model: str
    tokens_per_second: float | None = None  # the median of `rounds`
    rounds: list[float] = []
    lead_of_first: float | None = None  # the median, over the rounds, of the first server's ratio to this one
    first_token_ms: Percentiles | None = None
    inter_token_ms: Percentiles | None = None
    error: str | None = None


def race(
    servers: Sequence[Server], workload: str, rounds: int, advance: Callable[[], object]
) -> list[Result]:
    """Servers take turns within a round, on the same requests, so that a noisy machine hits them alike."""
    outcomes: dict[Server, list[Outcome]] = {server: [] for server in servers}
    errors: dict[Server, str] = {}
    for _ in range(rounds):
        seed = Random().getrandbits(64)
        for server in servers:
            try:
                if server not in errors:
                    outcomes[server].append(WORKLOADS[workload](server, Random(seed)))
            except ClientError as error:
                errors[server] = str(error)
            advance()
    results = [
        Result(workload, server.name, server.model, error=errors[server])
        if server in errors
        else summary(workload, server, outcomes[server])
        for server in servers
    ]
    for other in results[1:]:
        if ratios := [a / b for a, b in zip(results[0].rounds, other.rounds, strict=False) if b]:
            other.lead_of_first = round(median(ratios), 2)
    return results


def summary(workload: str, server: Server, outcomes: list[Outcome]) -> Result:
    replies = [reply for own, _ in outcomes for reply in own]
    rates = [round(rate, 1) for _, rate in outcomes]
    return Result(
        workload,
        server.name,
        server.model,
        tokens_per_second=median(rates),
        rounds=rates,
        first_token_ms=percentiles([reply.arrivals[0] - reply.sent for reply in replies]),
        inter_token_ms=percentiles([b - a for reply in replies for a, b in pairwise(reply.arrivals)]),
    )


def percentiles(seconds: list[float]) -> Percentiles | None:
    if not seconds:
        return None
    p99 = sorted(seconds)[math.ceil(0.99 * len(seconds)) - 1]
    return Percentiles(round(median(seconds) * 1000, 1), round(p99 * 1000, 1))
