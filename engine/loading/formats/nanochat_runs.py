"""Finds a checkpoint among nanochat's folders: `<stage>_checkpoints/d<depth>/model_<step>.pt`."""

import re
from pathlib import Path
from typing import NamedTuple

from engine.errors import LoadError

# nanochat's own chat takes the SFT model unless it is told otherwise.
STAGES = ("chatsft_checkpoints", "chatrl_checkpoints", "mid_checkpoints", "base_checkpoints")
STEP_FILE = re.compile(r"(model|meta|optim)_([0-9]+)(?:_rank[0-9]+)?\.(?:pt|json)")
WEIGHTS_FILE = re.compile(r"model_([0-9]+)\.pt")


class SavedStep(NamedTuple):
    folder: Path
    digits: str  # the step, as the files' names spell it

    @property
    def step(self) -> int:
        return int(self.digits)

    @property
    def weights(self) -> Path:
        return self.folder / f"model_{self.digits}.pt"

    @property
    def meta(self) -> Path:
        return self.folder / f"meta_{self.digits}.json"


def find_step(path: Path) -> SavedStep | None:
    """What a path stands for if it is nanochat's, going by names alone. A step's other files name it too."""
    try:
        if path.is_dir():
            return step_in_folder(path)
        named = STEP_FILE.fullmatch(path.name)
        saved = SavedStep(path.parent, named[2]) if named else None
        return saved if saved and saved.weights.is_file() else None
    except OSError as error:
        raise LoadError(f"Cannot read {error.filename}: {error.strerror}.") from None


def step_in_folder(folder: Path) -> SavedStep | None:
    if (folder / "config.json").exists():
        return None
    if folder.resolve().name.endswith("_checkpoints") and (saved := deepest_run(folder)):
        return saved
    in_stages = (deepest_run(folder / stage) for stage in STAGES if (folder / stage).is_dir())
    return last_step(folder) or next(filter(None, in_stages), None)


def deepest_run(stage: Path) -> SavedStep | None:
    """Among runs of one depth, or with names that give none, the one that was saved last."""

    def rank(saved: SavedStep) -> tuple[int, int]:
        depth = re.match(r"d([0-9]+)", saved.folder.name)
        return int(depth[1]) if depth else -1, saved.weights.stat().st_mtime_ns

    runs = [last_step(run) for run in sorted(stage.iterdir()) if run.is_dir()]
    return max(filter(None, runs), key=rank, default=None)


def last_step(run: Path) -> SavedStep | None:
    """The meta file is written after the weights, so a step that lacks it is still being saved."""
    matches = (WEIGHTS_FILE.fullmatch(file.name) for file in run.iterdir())
    steps = [SavedStep(run, match[1]) for match in matches if match]
    finished = [saved for saved in steps if saved.meta.is_file()]
    return max(finished, key=lambda saved: saved.step, default=None)
