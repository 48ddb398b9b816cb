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
# The converter takes these for ordinary pieces if a Gemma's tokenizer_config.json does not list them.
GEMMA_MARKERS = ("<start_of_turn>", "<end_of_turn>", "<|turn>", "<turn|>", "<eos>")
# Each of Phi-3's other markers swallows the white space after it, which no file records.
PHI3_UNSTRIPPED = ("<unk>", "<s>", "<|endoftext|>")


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
    inner.add_tokens(added_tokens(pieces, kinds, str(fields.get("general.architecture")), own["model"]))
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


def added_tokens(pieces: list[str], kinds: list[int], architecture: str, model: str) -> list[AddedToken]:
    markers = GEMMA_MARKERS if architecture.startswith("gemma") else ()
    is_phi3 = architecture == "phi3" and model == "llama"  # Phi-4 has the same architecture
    added = []
    for piece, kind in zip(pieces, kinds, strict=True):
        is_special = kind in (TokenType.CONTROL, TokenType.UNKNOWN) or piece in markers
        if is_special or kind == TokenType.USER_DEFINED:
            strips = is_phi3 and piece not in PHI3_UNSTRIPPED
            added.append(AddedToken(piece, normalized=False, special=is_special, rstrip=strips))
    return added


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
