"""An engine and the models that it serves: a base and its adapters, which load and retire together."""

from app.config.settings import Settings
from app.serving.models.served_model import ServedModel
from engine import Engine


class Deployment:
    def __init__(self, engine: Engine, settings: Settings) -> None:
        self.engine = engine
        # An embedder or a reranker has no chat format or sampling defaults, and so no entry here.
        self.models = [
            ServedModel(engine, adapter, settings)
            for adapter, model in enumerate(engine.models)
            if model.task == "generate"
        ]
