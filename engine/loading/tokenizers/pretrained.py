"""Builds the tokenizer that transformers' `AutoTokenizer` would, from a tokenizer.json or a vocabulary."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, models, pre_tokenizers, processors

from engine.errors import LoadError
from engine.loading.files.folder import read_json, read_text
from engine.loading.tokenizers import pipelines
from engine.loading.tokenizers.classes import (
    BERT,
    CLASSES,
    Settings,
    TokenizerClass,
    choose_class,
    declared_class,
)
from engine.loading.tokenizers.declarations import add_declared, named_tokens
from engine.text.json_tokenizer import JsonTokenizer, decoder_steps


def from_json(path: Path, settings: Settings, kind: TokenizerClass | None) -> JsonTokenizer:
    """The file's post-processor says whether a BOS is added, whatever `add_bos_token` is."""
    saved = Tokenizer.from_str(read_text(path))
    tokenizer = saved
    if kind and fits(kind, saved):
        settings = {**kind.default_tokens, **settings}
        if kind.model is models.BPE:
            saved.model.dropout = None
            saved.model.ignore_merges = False
        tokenizer = kind.pipeline(settings).around(saved.model)
        if kind.model is models.Unigram:  # its normaliser is a table that was trained with it
            tokenizer.normalizer = saved.normalizer
        tokenizer.post_processor = bert_framing(saved, settings) if kind is BERT else saved.post_processor
    add_declared(tokenizer, saved.get_added_tokens_decoder(), path.parent, settings)
    return JsonTokenizer(tokenizer)


def fits(kind: TokenizerClass, saved: Tokenizer) -> bool:
    """Files often name a class of another sort, whose rules would lose characters."""
    if not isinstance(saved.model, kind.model):
        return False
    if not isinstance(saved.model, models.BPE):
        return True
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


def from_word_pieces(path: Path, settings: Settings) -> JsonTokenizer:
    """BERT's vocab.txt, which has a piece on each line."""
    if (name := declared_class(settings, {})) and CLASSES.get(name) is not BERT:
        raise LoadError(f"{path} does not say how a {name} splits a text. Add its tokenizer.json.")
    settings = {**BERT.default_tokens, **settings}
    pieces = read_text(path).removesuffix("\n").split("\n")
    ids = {piece: number for number, piece in enumerate(pieces)}
    unknown = named_tokens(settings)["unk_token"].content
    tokenizer = BERT.pipeline(settings).around(models.WordPiece(ids, unk_token=unknown))
    tokenizer.post_processor = bert_framing(tokenizer, settings)
    add_declared(tokenizer, {}, path.parent, settings)
    return JsonTokenizer(tokenizer)


def bert_framing(tokenizer: Tokenizer, settings: Settings) -> processors.PostProcessor | None:
    separator, first = (named_tokens(settings)[name].content for name in ("sep_token", "cls_token"))
    separator_id, first_id = tokenizer.token_to_id(separator), tokenizer.token_to_id(first)
    if separator_id is None or first_id is None:
        return None
    return processors.BertProcessing((separator, separator_id), (first, first_id))


def with_declared_bos(inner: Tokenizer, settings: Settings) -> JsonTokenizer:
    tokenizer = JsonTokenizer(inner)
    bos = named_tokens(settings).get("bos_token")
    if bos and settings.get("add_bos_token"):
        tokenizer.start = [tokenizer.added[bos.content]]
    return tokenizer
