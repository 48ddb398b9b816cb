"""What can be told of a model before it loads. Its files are downloaded, but no weights are read."""

from typing import NamedTuple

from engine.loading.adapters.saved import find_adapter
from engine.loading.hub.locate import locate_model, logged
from engine.options import EngineOptions
from engine.request import Task


class Survey(NamedTuple):
    names: list[str]  # the model's own, and then its adapters'
    task: Task
    revision: str | None  # as in `Model`


def survey(options: EngineOptions) -> Survey:
    """Raises `LoadError` if a name is no file, folder or model. Any other fault is left for the load."""
    # These imports bring in torch, which `import engine` must not.
    from engine.loading.formats.detect import task_in
    from engine.loading.sources import find_sources

    base, sources = find_sources(options)
    return Survey([each.name for each in sources], task_in(base.located.path), sources[0].revision)


def is_adapter(name: str) -> bool:
    """A folder that has whole weights too is a model of its own, as it is when it is named first."""
    return find_adapter(logged(locate_model(name, revision=None))) is not None
