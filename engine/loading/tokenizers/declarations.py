"""The tokens that the files beside a tokenizer declare, which the tokenizer's own file may lack."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from engine.loading.files.folder import read_json

# A token that is new gets the next free id, so this order is transformers' own.
STANDARD_NAMES = ("bos_token", "eos_token", "unk_token", "sep_token", "pad_token", "cls_token", "mask_token")
FLAGS = ("single_word", "lstrip", "rstrip", "normalized", "special")


def read_settings(folder: Path) -> dict[str, Any]:
    """A tokenizer_config.json with `added_tokens_decoder` supersedes the older special_tokens_map.json."""
    settings = read_json(folder / "tokenizer_config.json")
    if "added_tokens_decoder" in settings:
        return settings
    return settings | read_json(folder / "special_tokens_map.json")


def as_token(saved: Any, **defaults: bool) -> AddedToken:
    """A token is saved as its text, or as an object with its flags."""
    if isinstance(saved, str):
        return AddedToken(saved, **defaults)
    flags = {flag: saved[flag] for flag in FLAGS if isinstance(saved.get(flag), bool)}
    return AddedToken(saved["content"], **defaults | flags)


def is_token(saved: Any) -> bool:
    text = saved.get("content") if isinstance(saved, dict) else saved
    return isinstance(text, str) and text != ""


def named_tokens(settings: Mapping[str, Any]) -> dict[str, AddedToken]:
    """`bos_token` and the like, and a model's own, such as `image_token`."""
    saved = {name: settings.get(name) for name in STANDARD_NAMES}
    saved |= {name: value for name, value in settings.items() if name.endswith("_token")}
    if isinstance(extra := settings.get("extra_special_tokens"), dict):
        saved |= extra
    return {name: as_token(value, special=True) for name, value in saved.items() if is_token(value)}


def special_tokens(settings: Mapping[str, Any]) -> list[AddedToken]:
    extra = settings.get("extra_special_tokens") or settings.get("additional_special_tokens")
    unnamed = extra if isinstance(extra, list) else []
    return [*named_tokens(settings).values(), *(as_token(each, special=True) for each in unnamed)]


def numbered_tokens(folder: Path, settings: Mapping[str, Any]) -> dict[int, AddedToken]:
    if "added_tokens_decoder" in settings:
        return {int(number): as_token(saved) for number, saved in settings["added_tokens_decoder"].items()}
    special = {token.content for token in special_tokens(settings)}
    listed = read_json(folder / "added_tokens.json")
    return {number: AddedToken(text, special=text in special) for text, number in listed.items()}


def add_declared(
    tokenizer: Tokenizer, own: Mapping[int, AddedToken], folder: Path, settings: Mapping[str, Any]
) -> None:
    """`own` holds the added tokens of the tokenizer's file. Only `added_tokens_decoder` overrides them."""
    declared = numbered_tokens(folder, settings)
    numbered = {**own, **declared} if "added_tokens_decoder" in settings else {**declared, **own}
    tokens = {token.content: token for _, token in sorted(numbered.items())}
    for token in special_tokens(settings):
        # A special token has no text in a reply, which would be wrong for a padding token such as "!".
        if token.content not in tokens and len(token.content) == 1:
            token.special = False
        tokens.setdefault(token.content, token)
    tokenizer.add_tokens(list(tokens.values()))
