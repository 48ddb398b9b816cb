"""Rebuilds the tokenizer that a GGUF file describes."""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Tokenizer, models

from engine.errors import LoadError
from engine.loading.checkpoint import Conventions, Vocabulary
from engine.loading.tokenizers import pipelines
from engine.loading.tokenizers.gguf_splitting import SPLITTINGS
from engine.text.json_tokenizer import JsonTokenizer

PREFIX = "tokenizer.ggml."
# A file has room for one or two end tokens, and these models declare more.
OTHER_ENDS = (
    "<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>",
    "<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>",
)  # fmt: skip


def gguf_vocabulary(fields: Mapping[str, Any]) -> Vocabulary:
    own = {key.removeprefix(PREFIX): value for key, value in fields.items() if key.startswith(PREFIX)}
    build = {"gpt2": byte_level, "llama": sentencepiece, "gemma4": gemma4}.get(own.get("model", ""))
    if not build or not own.get("tokens"):
        raise unsupported(own.get("model"))
    pieces: list[str] = own["tokens"]
    kinds = own.get("token_type") or [TokenType.NORMAL] * len(pieces)
    try:
        inner = build(
            {piece: token for token, piece in enumerate(pieces) if kinds[token] != TokenType.UNUSED}, own
        )
    except LoadError:
        raise
    except Exception as error:  # the library raises nothing narrower
        raise LoadError(f"The file's tokenizer is damaged ({error}). Name one with --tokenizer.") from None
    inner.add_tokens(
        [
            AddedToken(piece, normalized=False, special=kind != TokenType.USER_DEFINED)
            for piece, kind in zip(pieces, kinds, strict=True)
            if kind in (TokenType.CONTROL, TokenType.UNKNOWN, TokenType.USER_DEFINED)
        ]
    )
    tokenizer = JsonTokenizer(inner)
    named = {
        name: own[f"{name}_token_id"] for name in ("bos", "eos", "eot", "eom") if f"{name}_token_id" in own
    }
    if "bos" in named and adds_bos(own):
        tokenizer.start = [named["bos"]]
    ends = {named[name] for name in named if name != "bos"} | {
        tokenizer.added[t] for t in OTHER_ENDS if t in tokenizer.added
    }
    texts = {f"{name}_token": pieces[token] for name, token in named.items() if token < len(pieces)}
    return Vocabulary(tokenizer, Conventions(named_tokens=texts, end_tokens=frozenset(ends)))


def adds_bos(own: Mapping[str, Any]) -> bool:
    if own["model"] == "gemma4":
        return True  # Its first files wrongly say that it has none.
    by_default = own["model"] == "llama" or SPLITTINGS[own.get("pre", "default")].adds_bos
    return bool(own.get("add_bos_token", by_default))


def unsupported(kind: object) -> LoadError:
    return LoadError(
        f"The file's kind of tokenizer, {kind}, is not supported. Name the original with --tokenizer."
    )


def byte_level(ids: dict[str, int], own: Mapping[str, Any]) -> Tokenizer:
    name = own.get("pre", "default")
    if name not in SPLITTINGS:
        raise unsupported(name)
    splitting = SPLITTINGS[name]
    model = models.BPE(ids, pipelines.parse_merges(own["merges"]), ignore_merges=splitting.ignores_merges)
    return pipelines.byte_level(splitting.patterns, splitting.nfc).around(model)


def sentencepiece(ids: dict[str, int], own: Mapping[str, Any]) -> Tokenizer:
    best_first = sorted(ids, key=lambda piece: -own["scores"][ids[piece]])
    model = pipelines.ranked_bpe(ids, best_first, unknown=own["tokens"][own.get("unknown_token_id", 0)])
    return pipelines.sentencepiece(own.get("add_space_prefix", True)).around(model)


def gemma4(ids: dict[str, int], own: Mapping[str, Any]) -> Tokenizer:
    """SentencePiece's pieces, with a list of merges in place of their scores."""
    model = models.BPE(ids, pipelines.parse_merges(own["merges"]), byte_fallback=True)
    return pipelines.sentencepiece(prefix_space=False).around(model)
