"""A model as requests name it, whether or not it is loaded."""

import time
from dataclasses import dataclass, field

from app.serving.metrics import ModelMetrics
from app.serving.models.catalog import Names
from app.serving.models.deployment import Deployment
from engine import Sampling, Task


@dataclass(frozen=True, kw_only=True)
class ModelFacts:
    """What a load has shown. It outlives the weights, so it refers to nothing large."""

    created: int = field(default_factory=lambda: int(time.time()))
    context: int | None = None
    parameters: int | None = None
    precision: str | None = None
    dimensions: int | None = None
    sampling: Sampling | None = None
    system_prompt: str | None = None
    reversed_words: bool = False
    step: int | None = None
    base: str | None = None
    notices: tuple[str, ...] = ()


@dataclass(eq=False)
class Listing:
    names: Names
    adapter: int  # its index among its engine's models
    task: Task
    metrics: ModelMetrics
    facts: ModelFacts = field(default_factory=ModelFacts)

    def learn_from(self, deployment: Deployment) -> None:
        model = deployment.engine.models[self.adapter]
        served = deployment.models[self.adapter] if deployment.models else None
        self.task = model.task
        self.facts = ModelFacts(
            context=model.context,
            parameters=model.parameters,
            precision=model.precision,
            dimensions=model.dimensions if model.task == "embed" else None,
            sampling=served.sampling if served else None,
            system_prompt=served.system_prompt if served else None,
            reversed_words=served.prompter.format.reversed_words if served else False,
            step=model.step,
            base=model.base,
            notices=model.notices + (served.prompter.format.notices if served else ()),
        )
