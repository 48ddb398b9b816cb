"""Loads the models, keeps them current, and stops them: the same for the command and for Ray Serve."""

from contextlib import ExitStack

from app.config.settings import Settings
from app.serving.reloader import Reloader
from app.serving.service import Service
from engine import CheckpointWatch, load_engine


class RunningService:
    def __init__(self, settings: Settings) -> None:
        watch = CheckpointWatch(settings) if settings.watch else None
        with ExitStack() as on_failure:
            self.service = Service(settings, on_failure.enter_context(load_engine(settings)))
            on_failure.pop_all()
        self._reloader = Reloader(self.service, watch) if watch else None
        if self._reloader:
            self._reloader.start()

    @property
    def stuck(self) -> bool:
        """It has been closed, but a step or a load has not returned."""
        is_loading = self._reloader is not None and self._reloader.busy
        return is_loading or any(engine.stuck for engine in self.service.models.engines())

    def close(self) -> None:
        self.service.models.drain()
        if self._reloader:
            self._reloader.stop()
        for engine in self.service.models.engines():
            engine.__exit__()
