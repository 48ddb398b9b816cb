"""An engine and the models that it serves: a base and its adapters, which load and retire together."""

from collections import Counter

from app.config.settings import Settings
from app.errors import StartupError
from app.serving.metrics import Metrics
from app.serving.served_model import ServedModel
from engine import Engine

Names = tuple[str, ...]


class Deployment:
    def __init__(
        self, engine: Engine, settings: Settings, metrics: Metrics, names: list[Names] | None = None
    ) -> None:
        """`names` are those of a deployment that this one replaces, for each of its models."""
        self.engine = engine
        self.names = names or served_names(engine, settings)
        self.models = [
            ServedModel(engine, adapter, own, settings, metrics) for adapter, own in enumerate(self.names)
        ]


def served_names(engine: Engine, settings: Settings) -> list[Names]:
    names: list[Names] = [(model.name,) for model in engine.models]
    names[0] = settings.served_name or names[0]
    for name, count in Counter(name for own in names for name in set(own)).items():
        if count > 1:
            raise StartupError(
                f"Two models would be served as {name}. Rename an adapter's folder, or give a link to it."
            )
    return names
