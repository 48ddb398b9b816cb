"""The Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.samples import Sample

from engine import Engine

OUTCOMES = ("completed", "cancelled", "rejected", "overloaded", "failed")
SECONDS = (
    0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 0.75,
    1, 1.5, 2.5, 5, 10, 30, 60, 120, 300, 600,
)  # fmt: skip
TOKENS_PER_SECOND = (1, 2, 5, 10, 15, 20, 30, 40, 50, 75, 100, 125, 150, 200, 300, 500, 1000, 2000)


class Metrics:
    def __init__(self, engine: Engine, model: str) -> None:
        self._registry = registry = CollectorRegistry()
        registry.register(EngineCollector(engine, model))
        ProcessCollector(registry=registry)

        def histogram(name: str, about: str, buckets: tuple[float, ...] = SECONDS) -> Histogram:
            return Histogram(name, about, ["model"], "rushlight", registry=registry, buckets=buckets).labels(
                model
            )

        def counter(name: str, about: str) -> Counter:
            return Counter(name, about, ["model"], "rushlight", registry=registry).labels(model)

        self.first_token = histogram("time_to_first_token_seconds", "From arrival to the first token.")
        self.inter_token = histogram("inter_token_seconds", "Between two tokens of a choice.")
        self.queue = histogram("queue_seconds", "From joining the queue to the start of the prompt.")
        self.request = histogram("request_seconds", "From arrival to the end, for admitted requests.")
        self.speed = histogram("tokens_per_second", "Per choice, after its first token.", TOKENS_PER_SECOND)
        self.prompt_tokens = counter("prompt_tokens", "Prompt tokens, cached ones included.")
        self.cached_tokens = counter("cached_prompt_tokens", "Prompt tokens found in the cache.")
        self.generated_tokens = counter("generated_tokens", "Tokens generated.")
        self.accepted_tokens = counter("accepted_draft_tokens", "Drafted tokens that proved right.")
        self.rejected_tokens = counter("rejected_draft_tokens", "Drafted tokens that were thrown away.")
        requests = Counter(
            "requests", "Requests to generate, by how they ended.", ["model", "outcome"], "rushlight",
            registry=registry,
        )  # fmt: skip
        self.requests = {outcome: requests.labels(model, outcome) for outcome in OUTCOMES}

    def samples(self) -> list[Sample]:
        families = (family for family in self._registry.collect() if family.name.startswith("rushlight_"))
        return [each for family in families for each in family.samples if not each.name.endswith("_created")]

    def exposition(self) -> bytes:
        return generate_latest(self._registry)


class EngineCollector(Collector):
    """Reads the engine's own state at each scrape, so the gauges cannot drift from it."""

    def __init__(self, engine: Engine, model: str) -> None:
        self._engine, self._model = engine, model

    def collect(self) -> Iterator[Metric]:
        load = self._engine.load()
        for kind, name, about, value in (
            (GaugeMetricFamily, "requests_running", "Requests in the batch.", load.running),
            (GaugeMetricFamily, "requests_waiting", "Requests queued or set aside.", load.waiting),
            (
                GaugeMetricFamily,
                "kv_cache_usage_ratio",
                "The share that running requests hold.",
                load.cache_usage,
            ),
            (CounterMetricFamily, "preemptions", "Sequences set aside for lack of cache.", load.preemptions),
        ):
            family = kind(f"rushlight_{name}", about, labels=["model"])
            family.add_metric([self._model], value)
            yield family
