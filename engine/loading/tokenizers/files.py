"""Finds and reads a tokenizer, with what the files beside it say about its use."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import tokenizers
from sentencepiece import SentencePieceProcessor

from engine.errors import LoadError
from engine.loading.checkpoint import Conventions, Vocabulary
from engine.loading.files import read_json, read_text
from engine.loading.pickles import read_plain_pickle
from engine.text.character_tokenizer import CharacterTokenizer
from engine.text.json_tokenizer import JsonTokenizer
from engine.text.sentencepiece_tokenizer import SentencePieceTokenizer
from engine.text.tokenizer import Tokenizer

NAMES = ("tokenizer.json", "tokenizer.model", "meta.pkl")
# The end tokens to look for when no file declares one.
USUAL_ENDS = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>", "[EOS]")


def find_tokenizer(folder: Path, elsewhere: Iterable[Path] = ()) -> Path | None:
    others = list(folder.glob("*.model"))
    candidates = [*(folder / name for name in NAMES), *(others if len(others) == 1 else []), *elsewhere]
    return next((path for path in candidates if path.is_file()), None)


def no_tokenizer(folder: Path) -> LoadError:
    return LoadError(f"{folder} has no {', '.join(NAMES[:-1])} or {NAMES[-1]}. Name one with --tokenizer.")


def read_vocabulary(path: Path) -> Vocabulary:
    """`path` is a tokenizer's file, or its folder."""
    if not (file := find_tokenizer(path) if path.is_dir() else path):
        raise no_tokenizer(path)
    tokenizer = read_tokenizer(file)
    implied = {}
    if ends := [text for text in USUAL_ENDS if text in tokenizer.added]:
        implied["eos_token"] = ends[0]
    if tokenizer.start:
        implied["bos_token"] = tokenizer.token_bytes(tokenizer.start[0]).decode()
    return Vocabulary(tokenizer, read_conventions(file.parent).over(Conventions(named_tokens=implied)))


def read_tokenizer(path: Path) -> Tokenizer:
    try:
        with path.open("rb") as file:
            start = file.read(64)
        if start.startswith(b"\x80"):
            return CharacterTokenizer(characters(read_plain_pickle(path)))
        if path.suffix == ".json" or start.lstrip(b"\xef\xbb\xbf ").startswith(b"{"):
            return JsonTokenizer(tokenizers.Tokenizer.from_str(read_text(path)))
        return SentencePieceTokenizer(SentencePieceProcessor(model_file=str(path)), added_tokens(path.parent))
    except LoadError:
        raise
    except Exception as error:  # the libraries raise nothing narrower
        cause = str(error).strip().partition("\n")[0].rstrip(".")
        raise LoadError(
            f"Cannot read the tokenizer {path} ({cause}). Name a whole one with --tokenizer."
        ) from None


def characters(meta: Any) -> dict[str, int]:
    ids = meta.get("stoi") if isinstance(meta, dict) else None
    if not isinstance(ids, dict) or not all(isinstance(key, str) and len(key) == 1 for key in ids):
        raise ValueError("it has no `stoi` table of characters")
    return ids


def added_tokens(folder: Path) -> dict[str, int]:
    listed = read_json(folder / "tokenizer_config.json").get("added_tokens_decoder", {})
    return read_json(folder / "added_tokens.json") | {listed[key]["content"]: int(key) for key in listed}


def read_conventions(folder: Path) -> Conventions:
    config = read_json(folder / "special_tokens_map.json") | read_json(folder / "tokenizer_config.json")
    named = {key: value for key, value in config.items() if key.endswith("_token")}
    texts = {key: value.get("content") if isinstance(value, dict) else value for key, value in named.items()}
    templates = templates_in(folder, config)
    return Conventions(
        chat_template=templates.get("default"),
        tool_template=templates.get("tool_use"),
        named_tokens={key: text for key, text in texts.items() if isinstance(text, str)},
    )


def templates_in(folder: Path, tokenizer_config: dict[str, Any]) -> dict[str, str]:
    listed = (read_json(folder / "chat_template.json") | tokenizer_config).get("chat_template") or []
    templates = (
        {"default": listed}
        if isinstance(listed, str)
        else {each["name"]: each["template"] for each in listed}
    )
    files = {"default": "chat_template.jinja", "tool_use": "additional_chat_templates/tool_use.jinja"}
    return templates | {
        name: read_text(folder / file) for name, file in files.items() if (folder / file).is_file()
    }
