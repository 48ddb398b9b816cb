"""Starts the models and stops them: the same for the commands and for Ray Serve."""

from contextlib import ExitStack

from app.config.settings import Settings
from app.history.history import History
from app.serving.models.catalog import plan_models
from app.serving.models.manager import Keeper
from app.serving.service import Service
from engine import CheckpointPin, CheckpointWatch, LoadError, SharedMemory, load_engine


class RunningService:
    def __init__(
        self, settings: Settings, history: History | None = None, pins_every_model: bool = False
    ) -> None:
        first, others = plan_models(settings)
        models = [first, *(each.settings for each in others)]
        watches = watches_for(models)
        # A pin reads the weights once more, which a model that is never unloaded can do without.
        may_unload = bool(others or first.idle_seconds)
        pins = [
            CheckpointPin(each) if (may_unload or pins_every_model) and not watch else None
            for each, watch in zip(models, watches, strict=True)
        ]
        memory = None
        if others or settings.memory_mb:
            generators = 1 + sum(each.task == "generate" for each in others)
            memory = SharedMemory(settings.memory_mb, generators, self._unload_one)
        with ExitStack() as on_failure:
            engine = on_failure.enter_context(load_engine(first, memory=memory, pin=pins[0]))
            if pins[0]:
                pins[0].accept()
            self.service = Service(first, engine, others, history)
            on_failure.pop_all()
        self.pins = {slot: pin for slot, pin in zip(self.service.models.slots, pins, strict=True) if pin}
        self._keeper = Keeper(self.service, memory, watches, pins)
        self._keeper.start()

    @property
    def stuck(self) -> bool:
        """It has been closed, but a step or a load has not returned."""
        return self._keeper.busy or any(engine.stuck for engine in self.service.models.engines())

    def close(self) -> None:
        self.service.models.drain()
        self._keeper.stop()
        for engine in self.service.models.engines():
            engine.__exit__()

    def _unload_one(self, device: str) -> bool:
        return self._keeper.unload_least_recently_used(device)


def watches_for(models: list[Settings]) -> list[CheckpointWatch | None]:
    """--watch passes over the models on the hub, unless that leaves it nothing to follow."""
    watches: list[CheckpointWatch | None] = []
    errors = []
    for settings in models:
        try:
            watches.append(CheckpointWatch(settings) if settings.watch else None)
        except LoadError as error:
            watches.append(None)
            errors.append(error)
    if errors and not any(watches):
        raise errors[0]
    return watches
