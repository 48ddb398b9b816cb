"""What the whole process shares, whichever model a request names."""

from pathlib import Path

from platformdirs import user_data_path

from app.config.settings import Settings
from app.history.database import Database
from app.serving.deployment import Deployment
from app.serving.memory import MemoryBudget
from app.serving.metrics import Metrics
from app.serving.registry import ModelRegistry
from app.serving.workers import Workers
from engine import Engine


class Service:
    def __init__(self, settings: Settings, engine: Engine) -> None:
        self.settings = settings
        self.metrics = Metrics()
        self.workers = Workers()
        self.memory = MemoryBudget()
        self.models = ModelRegistry(Deployment(engine, settings, self.metrics))
        self.metrics.report_loads(self.models.loads)
        folder = Path(settings.data_dir).expanduser() if settings.data_dir else user_data_path("rushlight")
        self.database = Database(folder, settings.retention_days)
        self.database.check()
