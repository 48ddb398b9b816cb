"""Finds a checkpoint among nanochat's folders: `<stage>_checkpoints/d<depth>/model_<step>.pt`."""

import re
import zipfile
from pathlib import Path
from typing import NamedTuple

from engine.errors import LoadError
from engine.loading.files.folder import weight_files
from engine.models.families.nanochat_releases import FIRST_QUERIES

# nanochat's own chat takes the SFT model unless it is told otherwise.
STAGES = ("chatsft_checkpoints", "chatrl_checkpoints", "mid_checkpoints", "base_checkpoints")
STEP_FILE = re.compile(r"(?:model|meta|optim)_([0-9]+)(?:_rank[0-9]+)?\.(?:pt|json)")
WEIGHTS_FILE = re.compile(r"model_([0-9]+)\.pt")
TOKENIZER = "tokenizer.pkl"
# The first layer's names come well within this much of a state dict's pickle.
NAMES_BYTES = 1 << 16


class SavedStep(NamedTuple):
    weights: Path
    meta: Path  # which a copy may lack
    step: int | None  # None if the weights were renamed

    @staticmethod
    def numbered(folder: Path, digits: str) -> "SavedStep":
        return SavedStep(folder / f"model_{digits}.pt", folder / f"meta_{digits}.json", int(digits))

    @staticmethod
    def renamed(weights: Path) -> "SavedStep":
        metas = list(weights.parent.glob("meta*.json"))
        return SavedStep(weights, metas[0] if len(metas) == 1 else weights.with_name("meta.json"), None)


def find_step(path: Path) -> SavedStep | None:
    """What a path stands for if it is nanochat's. A numbered step may still be another trainer's."""
    try:
        return step_in_folder(path) if path.is_dir() else step_of_file(path)
    except OSError as error:
        raise LoadError(f"Cannot read {error.filename}: {error.strerror}.") from None


def step_of_file(file: Path) -> SavedStep | None:
    """A step's meta file and its optimiser's files stand for its weights."""
    if named := STEP_FILE.fullmatch(file.name):
        saved = SavedStep.numbered(file.parent, named[1])
        return saved if saved.weights.is_file() else None
    return SavedStep.renamed(file) if has_nanochat_names(file) else None


def step_in_folder(folder: Path) -> SavedStep | None:
    is_converted = (folder / "config.json").exists() and weight_files(folder)[0].exists()
    if is_converted:
        return None
    if saved := last_step(folder):
        return saved
    is_stage = folder.resolve().name.endswith("_checkpoints")
    for stage in [folder] if is_stage else [folder / name for name in STAGES]:
        if stage.is_dir() and (saved := deepest_run(stage)):
            return saved
    if (folder / TOKENIZER).is_file():
        renamed = [file for file in folder.glob("*.pt") if has_nanochat_names(file)]
        return SavedStep.renamed(renamed[0]) if len(renamed) == 1 else None
    return None


def deepest_run(stage: Path) -> SavedStep | None:
    """Among runs of one depth, or with names that give none, the one that was saved last."""

    def rank(saved: SavedStep) -> tuple[bool, int, int]:
        depth = re.match(r"d([0-9]+)", saved.weights.parent.name)
        return saved.meta.is_file(), int(depth[1]) if depth else -1, saved.weights.stat().st_mtime_ns

    runs = [last_step(run) for run in sorted(stage.iterdir()) if run.is_dir()]
    return max(filter(None, runs), key=rank, default=None)


def last_step(run: Path) -> SavedStep | None:
    """The meta file is written after the weights, so a step that lacks it may not be whole yet."""
    matches = (WEIGHTS_FILE.fullmatch(file.name) for file in run.iterdir() if file.is_file())
    steps = [SavedStep.numbered(run, match[1]) for match in matches if match]
    return max(steps, key=lambda saved: (saved.meta.is_file(), saved.step), default=None)


def has_nanochat_names(weights: Path) -> bool:
    """Looks for a name in the bytes of torch's archive, so that other trainers' files are not read twice."""
    try:
        with zipfile.ZipFile(weights) as archive:
            [pickled] = [name for name in archive.namelist() if name.endswith("/data.pkl")]
            with archive.open(pickled) as file:
                return FIRST_QUERIES.encode() in file.read(NAMES_BYTES)
    except Exception:  # zipfile raises whatever it runs into, and the file's own loader will say what
        return False


def tokenizer_places(saved: SavedStep) -> list[Path]:
    """Nearest first. A copy may be flat, and a link to a run may have its tokenizer above either end."""
    places = []
    for run in (saved.weights.parent.resolve(), saved.weights.parent.absolute()):
        places.append(run / TOKENIZER)
        places += [folder / "tokenizer" / TOKENIZER for folder in (run, run.parent, run.parent.parent)]
    return places
