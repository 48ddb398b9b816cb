"""minimind's files: `out/<stage>_<width>[_moe].pth`, with no config, and a tokenizer in `model/`."""

import re
from dataclasses import replace
from functools import partial
from pathlib import Path

from engine.errors import LoadError
from engine.loading.checkpoint import Checkpoint, Vocabulary
from engine.loading.formats.model_config import given_config
from engine.loading.formats.trainers.low_rank import merged
from engine.loading.formats.trainers.state_dict import StateDict
from engine.loading.formats.trainers.training import (
    SavedFile,
    note_tokenizer,
    open_training_checkpoint,
    read_saved,
    start_with_bos,
)
from engine.loading.report import note
from engine.loading.tokenizers.files import find_tokenizer, no_tokenizer, read_vocabulary
from engine.models.families.minimind import MINIMIND
from engine.models.families.nanogpt import LLAMA2C
from engine.models.weights import Tensors
from engine.request import Sampling

FILE_NAME = re.compile(r"(?P<stage>.+?)(?P<size>_[0-9]+(?:_moe)?)(?:_resume)?\.pth")
STAGES = re.compile(r"pretrain|full_sft|full_dist|dpo|rlhf|reason|ppo_actor|grpo|spo|agent|lora_\w+")
# The defaults of its own chat.
SAMPLING = Sampling(temperature=0.85, top_p=0.95, top_k=50)
DOWN = ".lora.A.weight"
UP = ".lora.B.weight"
BASE_KEY = "from_weight"  # as its trainer calls the stage that a LoRA starts from
# Its template has its own name for the switch that a request's reasoning effort sets.
THINKING_SWITCH = "{%- set open_thinking = open_thinking | default(enable_thinking | default(false)) -%}"
BASE_MODEL = "A pretrain checkpoint has not been trained to chat. Use /v1/completions."


def stage_of(path: Path) -> str | None:
    """None if the file is not named as minimind's. A stage of another name counts only in its project."""
    named = FILE_NAME.fullmatch(path.name)
    if not named:
        return None
    in_project = any((folder / "model_minimind.py").is_file() for folder in model_folders(path))
    return named["stage"] if in_project or STAGES.fullmatch(named["stage"]) else None


def model_folders(weights: Path) -> list[Path]:
    """Its LoRA files once lay a level deeper, in `out/lora`."""
    return [folder / "model" for folder in weights.absolute().parents[1:3]]


def last_stages(files: list[Path]) -> list[Path]:
    """Of a folder of minimind's files, those that no other file there builds on or repeats."""
    if not all(map(stage_of, files)):
        return files
    resumed = {path.name.replace("_resume.pth", ".pth") for path in files if path.stem.endswith("_resume")}
    files = [path for path in files if path.name not in resumed]
    files = [path for path in files if not path.name.startswith("lora_")] or files
    return [path for path in files if stage_of(path) != "pretrain"] or files


def open_minimind(saved: SavedFile, state: StateDict) -> Checkpoint | None:
    """None if the file is not minimind's."""
    path, stage = saved.path, stage_of(saved.path)
    is_lora = any(name.endswith(DOWN) for name in saved.tensors)
    base = None
    if is_lora and all(name.endswith((DOWN, UP)) for name in saved.tensors):
        base = base_of(path, given_config(state.options).get(BASE_KEY, "full_sft"))
        saved = saved._replace(files=(path, base), tensors={**read_saved(base).tensors, **saved.tensors})
        state = replace(state, own_keys=(BASE_KEY,))
    tensors = with_lora_merged(saved.tensors) if is_lora else saved.tensors
    state = replace(state, tensors=tensors, named_as_minimind=bool(stage) and has_width_of(path, tensors))
    recognised = state.recognised()
    # Until 2025-04-26 it had llama2.c's names.
    trainers = (MINIMIND, LLAMA2C) if state.named_as_minimind else (MINIMIND,)
    if not recognised or recognised.trainer not in trainers:
        return None
    checkpoint = open_training_checkpoint(saved, state)
    if base:
        note(
            f"The LoRA is merged into {base}. No file records its base: "
            f"if it was another stage, give --model-config {BASE_KEY}=STAGE."
        )
    if stage == "pretrain":
        note(BASE_MODEL)
    return replace(
        checkpoint,
        vocabulary=partial(vocabulary_of, path, starts_with_bos=stage == "pretrain"),
        sampling=SAMPLING,
    )


def has_width_of(path: Path, tensors: Tensors) -> bool:
    """Other scripts write `pretrain_1000.pth` too, and mean the step."""
    named = FILE_NAME.fullmatch(path.name)
    norm = tensors.get("model.norm.weight") or tensors.get("norm.weight")
    return bool(named and norm and norm.shape == (int(named["size"].split("_")[1]),))


def base_of(lora: Path, stage: object) -> Path:
    named = FILE_NAME.fullmatch(lora.name)
    name = f"{stage}{named['size'] if named else '_WIDTH'}.pth"
    folder = lora.absolute().parent
    for path in (folder / name, folder.parent / name, Path(str(stage))):
        if path.is_file():
            return path
    raise LoadError(
        f"{lora} is a LoRA of minimind's, and its base {name} is not beside it. "
        f"Name the base's stage, or its file, with --model-config {BASE_KEY}=VALUE."
    )


def with_lora_merged(tensors: Tensors) -> Tensors:
    result = dict(tensors)
    for stem in (name.removesuffix(DOWN) for name in tensors if name.endswith(DOWN)):
        down, up = result.pop(stem + DOWN), result.pop(stem + UP, None)
        result[f"{stem}.weight"] = merged(tensors, f"{stem}.weight", down, up)
    return result


def vocabulary_of(weights: Path, starts_with_bos: bool) -> Vocabulary:
    projects = model_folders(weights)
    folders = [weights.parent, *projects, *(folder / "minimind_tokenizer" for folder in projects)]
    found = next(filter(find_tokenizer, folders), None)
    if not found:
        raise LoadError(f"{no_tokenizer(weights.parent)} minimind keeps its own in its `model` folder.")
    vocabulary = read_vocabulary(found)
    if starts_with_bos:
        start_with_bos(vocabulary)
    conventions = vocabulary.conventions
    if conventions.chat_template and "open_thinking" in conventions.chat_template:
        conventions = replace(conventions, chat_template=THINKING_SWITCH + conventions.chat_template)
        vocabulary = replace(vocabulary, conventions=conventions)
    note_tokenizer(found)
    return vocabulary
