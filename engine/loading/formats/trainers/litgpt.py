"""litgpt's folders: `lit_model.pth` or its LoRA, with YAML files and the base model's tokenizer."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct

from engine.errors import LoadError
from engine.loading.checkpoint import Checkpoint, Conventions, Vocabulary
from engine.loading.files.folder import read_json, read_yaml
from engine.loading.formats.hf.folder import end_tokens
from engine.loading.formats.model_config import given_config
from engine.loading.formats.step_folders import tokenizer_folder
from engine.loading.formats.trainers.alpaca import alpaca_template
from engine.loading.formats.trainers.low_rank import Band, merged, misfit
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
from engine.models.families.hyperparameters import ConfigSource
from engine.models.families.litgpt import LITGPT
from engine.models.weights import Tensors
from engine.request import Sampling

WEIGHTS = "lit_model.pth"
SUFFIXES = ("", ".lora", ".adapter", ".adapter_v2")
CONFIG = "model_config.yaml"
BASE_KEY = "checkpoint_dir"  # as its trainer calls the base's folder
# The defaults of its own chat.
SAMPLING = Sampling(temperature=0.8, top_k=50)
# The styles that are Alpaca's format, and whether their preamble speaks of an input.
ALPACA_STYLES = {"Alpaca": False, "FLAN": False, "Longform": True}


class LoraSettings(Struct):
    checkpoint_dir: str
    lora_alpha: float
    lora_query: bool = False
    lora_key: bool = False
    lora_value: bool = False


def litgpt_weights(folder: Path) -> Path | None:
    """A LoRA run's last folder has the merged weights too, and they come first."""
    return next(filter(Path.is_file, (folder / f"{WEIGHTS}{suffix}" for suffix in SUFFIXES)), None)


def has_config(folder: Path) -> bool:
    """It is written after the weights."""
    return bool(read_yaml(folder / CONFIG))


def open_litgpt(saved: SavedFile, state: StateDict) -> Checkpoint | None:
    """None if the file is not litgpt's."""
    folder = saved.path.parent
    if any(name.endswith(".adapter_wte.weight") for name in saved.tensors):
        raise LoadError(
            f"{saved.path} is one of litgpt's adapters, which add to the network and cannot be merged. "
            "Serve a model from `litgpt finetune_lora` or `litgpt finetune_full`."
        )
    config = read_yaml(folder / CONFIG) if saved.path.name.startswith("lit_") or not saved.config else {}
    base = None
    if saved.path.name.endswith(".lora"):
        lora = lora_settings(folder, given_config(state.options))
        base = base_of(folder, lora.checkpoint_dir)
        tensors = with_lora_merged(read_saved(base).tensors, saved.tensors, lora)
        saved = saved._replace(files=(saved.path, base))
        state = replace(state, tensors=tensors, own_keys=(BASE_KEY,))
    recognised = state.recognised()
    if not recognised or recognised.trainer is not LITGPT:
        return None

    # A config.json here is the original model's, in transformers' terms.
    if config:
        state = replace(state, beside=ConfigSource(str(folder / CONFIG), config))
    style = str(read_yaml(folder / "prompt_style.yaml").get("class_path", ""))
    checkpoint = open_training_checkpoint(saved, state)
    if base:
        note(f"The LoRA is merged into {base}.")
    note_style(style)
    return replace(
        checkpoint,
        vocabulary=partial(vocabulary_of, folder, style),
        conventions=Conventions(chat_template=template_of(style), end_tokens=declared_ends(folder)),
        sampling=SAMPLING,
    )


def declared_ends(folder: Path) -> frozenset[int]:
    with suppress(LoadError):  # litgpt puts up with a malformed file, which some models have
        return end_tokens(read_json(folder / "generation_config.json"))
    return frozenset()


def template_of(style: str, starts_with_bos: bool = False) -> str | None:
    module, _, name = style.rpartition(".")
    if module == "litgpt.prompts" and name in ALPACA_STYLES:
        return alpaca_template(ALPACA_STYLES[name], starts_with_bos)
    return None


def note_style(style: str) -> None:
    if template_of(style):
        note("Chats are put in Alpaca's format, as prompt_style.yaml says.")
    elif style:
        note(
            f"The prompt style {style} is not built in, so the tokenizer's own chat template is used. "
            "If that differs, give the style as a --chat-template."
        )


def vocabulary_of(folder: Path, style: str) -> Vocabulary:
    """litgpt runs the tokenizer's file as it is written, and has its own rule for the BOS."""
    found = find_tokenizer(tokenizer_folder(folder))
    if not found:
        raise no_tokenizer(folder)
    vocabulary = read_vocabulary(found)
    tokenizer, conventions = vocabulary.tokenizer, vocabulary.conventions
    if adds_bos(found.parent):
        start_with_bos(vocabulary)
    else:
        tokenizer.start = []
    # The base's own template is not the one that the model was tuned with.
    if template := template_of(style, starts_with_bos=bool(tokenizer.start)):
        conventions = replace(conventions, chat_template=template, tool_template=None)
    note_tokenizer(found)
    return replace(vocabulary, conventions=conventions)


def adds_bos(folder: Path) -> bool:
    """In training. litgpt goes partly by the name of the tokenizer's folder, which was then the base's."""
    settings = read_json(folder / "tokenizer_config.json")
    run = read_yaml(folder / "hyperparameters.yaml")
    name = Path(str(run.get(BASE_KEY) or run.get("tokenizer_dir") or folder.resolve())).name
    is_smollm = name.startswith("SmolLM2") and name.endswith("Instruct")
    if settings and (is_smollm or name.startswith(("Llama-3", "Meta-Llama-3"))):
        return True
    return bool(settings.get("add_bos_token", settings.get("tokenizer_class") == "LlamaTokenizer"))


def lora_settings(folder: Path, given: Mapping[str, Any]) -> LoraSettings:
    path = folder / "hyperparameters.yaml"
    values = read_yaml(path) | {key: value for key, value in given.items() if key == BASE_KEY}
    try:
        return msgspec.convert(values, LoraSettings)
    except msgspec.ValidationError as error:
        raise LoadError(f"A LoRA of litgpt's needs its run's {path}: {error}.") from None


def base_of(folder: Path, named: str) -> Path:
    """The name is relative to where the trainer was started, which is likely to be above its output."""
    for start in (Path.cwd(), *folder.resolve().parents):
        for base in (start / Path(named).expanduser(), start / "checkpoints" / named):
            if (base / WEIGHTS).is_file():
                return base / WEIGHTS
    raise LoadError(
        f"The LoRA in {folder} was trained over {named}, and no {WEIGHTS} is there. "
        f"Name the base's folder with --model-config {BASE_KEY}=PATH."
    )


def with_lora_merged(base: Tensors, lora: Tensors, settings: LoraSettings) -> Tensors:
    result = dict(base)
    stems = {name.rpartition(".")[0] for name in lora}
    for stem in stems:
        name, down, up = f"{stem}.weight", lora.get(f"{stem}.lora_A"), lora.get(f"{stem}.lora_B")
        if not (up and len(up.shape) == 2 and name in base) or stem.endswith(".attn.attn"):
            raise misfit(name)
        bands = qkv_bands(base, name, settings) if stem.endswith(".attn.qkv") else None
        result[name] = merged(base, name, down, up, settings.lora_alpha / up.shape[1], bands)
    return result


def qkv_bands(base: Tensors, name: str, settings: LoraSettings) -> list[Band]:
    output = base.get(name.replace(".qkv.", ".proj."))
    if not output:
        raise misfit(name)
    queries = output.shape[-1]
    keys = (base[name].shape[0] - queries) // 2
    bands = (Band(0, queries), Band(queries, keys), Band(queries + keys, keys))
    enabled = (settings.lora_query, settings.lora_key, settings.lora_value)
    return [band for band, is_enabled in zip(bands, enabled, strict=True) if is_enabled]
