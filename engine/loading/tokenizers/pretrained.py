"""Builds the tokenizer that transformers' `AutoTokenizer` would, from a tokenizer.json or a vocab.json."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers

from engine.errors import LoadError
from engine.loading.files import read_json, read_text
from engine.loading.tokenizers import pipelines
from engine.loading.tokenizers.classes import CLASSES, Settings, TokenizerClass, choose_class, declared_class
from engine.loading.tokenizers.declarations import add_declared, named_tokens
from engine.text.json_tokenizer import JsonTokenizer, decoder_steps


def from_json(path: Path, settings: Settings, kind: TokenizerClass | None) -> JsonTokenizer:
    """The file's post-processor says whether a BOS is added, whatever `add_bos_token` is."""
    saved = Tokenizer.from_str(read_text(path))
    tokenizer = saved
    if kind and fits(kind, saved):
        settings = {**kind.default_tokens, **settings}
        saved.model.dropout = None
        saved.model.ignore_merges = False
        tokenizer = kind.pipeline(settings).around(saved.model)
        tokenizer.post_processor = saved.post_processor
    add_declared(tokenizer, saved.get_added_tokens_decoder(), path.parent, settings)
    return JsonTokenizer(tokenizer)


def fits(kind: TokenizerClass, saved: Tokenizer) -> bool:
    """Files often name a class of another sort, whose rules would lose characters."""
    if not isinstance(saved.model, models.BPE):
        return False
    if kind.is_byte_level:
        # A file with splitting steps of its own was trained with them. transformers drops SmolLM2's.
        has_own_steps = isinstance(saved.pre_tokenizer, pre_tokenizers.Sequence)
        return "ByteLevel" in decoder_steps(saved) and not has_own_steps
    return bool(saved.model.byte_fallback)


def from_vocab_and_merges(path: Path, settings: Settings, model_config: Mapping[str, Any]) -> JsonTokenizer:
    kind = choose_class(settings, model_config)
    if kind:
        settings = {**kind.default_tokens, **settings}
    elif not declared_class(settings, model_config) and "model_type" not in model_config:
        # The tokenizers library saves a byte-level BPE as these two files alone.
        kind = CLASSES["GPT2Tokenizer"]
    if not kind or not kind.is_byte_level:
        raise LoadError(
            f"{path} and merges.txt do not say how this model splits a text. "
            "Add its tokenizer.json, or name that with --tokenizer."
        )
    lines = read_text(path.with_name("merges.txt")).split("\n")
    merges = pipelines.parse_merges(line for line in lines if line and not line.startswith("#version"))
    tokenizer = kind.pipeline(settings).around(models.BPE(read_json(path), merges))
    add_declared(tokenizer, {}, path.parent, settings)
    return with_declared_bos(tokenizer, settings)


def with_declared_bos(inner: Tokenizer, settings: Settings) -> JsonTokenizer:
    tokenizer = JsonTokenizer(inner)
    bos = named_tokens(settings).get("bos_token")
    if bos and settings.get("add_bos_token"):
        tokenizer.start = [tokenizer.added[bos.content]]
    return tokenizer
