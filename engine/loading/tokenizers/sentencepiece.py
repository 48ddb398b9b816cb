"""Reads a SentencePiece model, for its own library or as transformers converts it."""

import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from sentencepiece import SentencePieceProcessor
from tokenizers import AddedToken

from engine.loading.tokenizers import pipelines
from engine.loading.tokenizers.classes import CLASSES, Settings, choose_class, declared_class
from engine.loading.tokenizers.declarations import add_declared, as_token, numbered_tokens
from engine.loading.tokenizers.pretrained import with_declared_bos
from engine.text.json_tokenizer import JsonTokenizer
from engine.text.sentencepiece_tokenizer import SentencePieceTokenizer


def from_sentencepiece(path: Path, settings: Settings) -> SentencePieceTokenizer:
    """The model as its own library runs it."""
    extra = {token.content: number for number, token in numbered_tokens(path.parent, settings).items()}
    tokenizer = SentencePieceTokenizer(SentencePieceProcessor(model_file=str(path)), extra)
    if settings.get("add_bos_token") is False:
        tokenizer.start = []
    return tokenizer


def convert_sentencepiece(
    path: Path, settings: Settings, model_config: Mapping[str, Any]
) -> JsonTokenizer | None:
    """The model as transformers converts it to BPE. None unless it is of Llama's or Gemma's sort."""
    kind = choose_class(settings, model_config)
    declared = kind or CLASSES.get(declared_class(settings, model_config))
    processor = SentencePieceProcessor(model_file=str(path))
    has_byte_fallback = processor.is_byte(processor.piece_to_id("<0x00>"))
    if not declared or declared.is_byte_level or not has_byte_fallback:
        return None

    settings = {**declared.default_tokens, **settings}
    ids = {processor.id_to_piece(token): token for token in range(processor.vocab_size())}
    whole = whole_pieces(processor)
    if kind:
        pipeline = kind.pipeline(settings)
        best_first = list(ids)  # A class ranks the pieces by their ids, and not by their scores.
    else:
        numbered = numbered_tokens(path.parent, settings)
        if any(not token.special and number not in numbered for number, token in whole.items()):
            return None  # A user-defined piece is then no added token, and only its own library runs it so.
        pipeline = classless_pipeline(processor, settings)
        best_first = sorted(ids, key=lambda piece: -processor.get_score(ids[piece]))
    unknown = processor.id_to_piece(processor.unk_id())
    tokenizer = pipeline.around(pipelines.ranked_bpe(ids, best_first, unknown))
    add_declared(tokenizer, whole, path.parent, settings)
    # A normalised marker would only be matched after a space.
    added = list(tokenizer.get_added_tokens_decoder().values())
    tokenizer.add_tokens([as_token(token.__getstate__() | {"normalized": False}) for token in added])
    return with_declared_bos(tokenizer, settings)


def classless_pipeline(processor: SentencePieceProcessor, settings: Settings) -> pipelines.Pipeline:
    prefix_space = processor.encode_as_pieces("a")[0].startswith("▁")
    if prefix_space and settings.get("legacy") is False:
        return pipelines.metaspace("first")
    return pipelines.sentencepiece(prefix_space)


def whole_pieces(processor: SentencePieceProcessor) -> dict[int, AddedToken]:
    """The control and user-defined pieces. The library only tells the latter by their score of +0."""
    whole = {}
    for token in range(processor.vocab_size()):
        score = processor.get_score(token)
        is_control = processor.is_control(token) or processor.is_unknown(token)
        is_unscored = score == 0 and math.copysign(1, score) > 0 and not processor.is_byte(token)
        if is_control or is_unscored:
            whole[token] = AddedToken(processor.id_to_piece(token), normalized=False, special=is_control)
    return whole
