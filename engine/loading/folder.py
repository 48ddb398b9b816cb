"""A model in the layout that transformers saves."""

from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from engine.errors import LoadError
from engine.loading.checkpoint import Checkpoint
from engine.loading.files import open_safetensors, read_json, weight_files
from engine.models.families import describe
from engine.models.weights import Weights
from engine.request import Sampling
from engine.text.json_tokenizer import JsonTokenizer

# Lengths are left out: they suit a script's example, and would cut chat replies short.
SAMPLING_KEYS = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "no_repeat_ngram_size")


def open_folder(folder: Path) -> Checkpoint:
    if not (folder / "config.json").is_file():
        raise LoadError(f"{folder} has no config.json. Give a folder that `save_pretrained` wrote.")
    config = read_json(folder / "config.json")
    generation = read_json(folder / "generation_config.json")
    tokenizer_config = read_json(folder / "special_tokens_map.json") | read_json(
        folder / "tokenizer_config.json"
    )
    weights = Weights(*describe(config), open_safetensors(weight_files(folder)))
    tokenizer = read_tokenizer(folder / "tokenizer.json")

    named = named_tokens(tokenizer_config)
    ends = {*as_list(config.get("eos_token_id")), *as_list(generation.get("eos_token_id"))}
    if len(named_end := tokenizer.encode(named.get("eos_token", ""))) == 1:
        ends.update(named_end)
    return Checkpoint(
        weights=weights,
        tokenizer=tokenizer,
        end_tokens=frozenset(ends),
        sampling=sampling_defaults(generation),
        chat_template=chat_template(folder, tokenizer_config),
        named_tokens=named,
    )


def read_tokenizer(path: Path) -> JsonTokenizer:
    try:
        inner = tokenizers.Tokenizer.from_file(str(path))
    except Exception as error:  # the library raises nothing narrower
        raise LoadError(f"Cannot read the tokenizer {path}: {error}.") from None
    return JsonTokenizer(inner)


def named_tokens(tokenizer_config: dict[str, Any]) -> dict[str, str]:
    named = {key: value for key, value in tokenizer_config.items() if key.endswith("_token")}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    return {key: text for key, text in texts.items() if isinstance(text, str)}


def chat_template(folder: Path, tokenizer_config: dict[str, Any]) -> str | None:
    if (path := folder / "chat_template.jinja").is_file():
        return path.read_text(encoding="utf-8-sig")
    template = tokenizer_config.get("chat_template") or read_json(folder / "chat_template.json").get(
        "chat_template"
    )
    if isinstance(template, list):
        return next((entry["template"] for entry in template if entry["name"] == "default"), None)
    return template


def sampling_defaults(generation: dict[str, Any]) -> Sampling:
    values = {key: generation[key] for key in SAMPLING_KEYS if generation.get(key) is not None}
    if generation.get("do_sample") is False:
        values["temperature"] = 0.0
    try:
        return msgspec.convert(values, Sampling)
    except msgspec.ValidationError as error:
        raise LoadError(f"generation_config.json is not valid: {error}.") from None


def as_list(ids: int | list[int] | None) -> list[int]:
    return [] if ids is None else ids if isinstance(ids, list) else [ids]
