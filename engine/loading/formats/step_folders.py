"""A run that saves each step in a folder of its own: a Trainer's `checkpoint-N`, or litgpt's `step-N`."""

import re
from contextlib import suppress
from pathlib import Path

from engine.errors import LoadError
from engine.loading.files.folder import read_json
from engine.loading.tokenizers.files import find_tokenizer

STEP_FOLDER = re.compile(r"(?:checkpoint|ckpt|step|global_step|iter)[-_]?([0-9]+)")
FINAL_FOLDER = re.compile(r"final([-_](model|checkpoint))?|checkpoint[-_]final")
TRAINER_STATE = "trainer_state.json"


def step_of_folder(folder: Path) -> int | None:
    with suppress(LoadError):
        if type(step := read_json(folder / TRAINER_STATE).get("global_step")) is int:
            return step
    named = STEP_FOLDER.fullmatch(folder.resolve().name)
    return int(named[1]) if named else None


def step_folders(run: Path) -> list[Path]:
    """The newest first. A folder for the end of training is newer than any step."""
    folders = sorted(path for path in run.iterdir() if path.is_dir())
    steps = {path: int(named[1]) for path in folders if (named := STEP_FOLDER.fullmatch(path.name))}
    final = [path for path in folders if FINAL_FOLDER.fullmatch(path.name)]
    return final + sorted(steps, key=steps.__getitem__, reverse=True)


def tokenizer_folder(folder: Path) -> Path:
    """The folder itself, unless it is one step of a run that saved its tokenizer only once, above."""
    own = folder.resolve()
    is_step = STEP_FOLDER.fullmatch(own.name) or FINAL_FOLDER.fullmatch(own.name)
    if is_step and not find_tokenizer(folder) and find_tokenizer(own.parent):
        return own.parent
    return folder
