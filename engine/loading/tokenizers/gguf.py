"""Rebuilds the tokenizer that a GGUF file describes."""

from collections.abc import Mapping
from typing import Any

from gguf import TokenType
from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

from engine.errors import LoadError
from engine.loading.checkpoint import Conventions, Vocabulary
from engine.text.json_tokenizer import JsonTokenizer

PREFIX = "tokenizer.ggml."
# How Llama 3 and Qwen cut a text into words. They differ in how many digits stay together.
WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,DIGITS}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# A file has room for one or two end tokens, and these models declare more.
OTHER_ENDS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>")


def gguf_vocabulary(fields: Mapping[str, Any]) -> Vocabulary:
    own = {key.removeprefix(PREFIX): value for key, value in fields.items() if key.startswith(PREFIX)}
    build = {"gpt2": byte_level, "llama": sentencepiece}.get(own.get("model", ""))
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
    if "bos" in named and own.get("add_bos_token", own["model"] == "llama" or own.get("pre") == "llama-bpe"):
        tokenizer.start = [named["bos"]]
    ends = {named[name] for name in named if name != "bos"} | {
        tokenizer.added[t] for t in OTHER_ENDS if t in tokenizer.added
    }
    texts = {f"{name}_token": pieces[token] for name, token in named.items() if token < len(pieces)}
    return Vocabulary(tokenizer, Conventions(named_tokens=texts, end_tokens=frozenset(ends)))


def unsupported(kind: object) -> LoadError:
    return LoadError(
        f"The file's kind of tokenizer, {kind}, is not supported. Name the original with --tokenizer."
    )


def byte_level(ids: dict[str, int], own: Mapping[str, Any]) -> Tokenizer:
    def words(digits: int) -> list[pre_tokenizers.PreTokenizer]:
        return [
            pre_tokenizers.Split(Regex(WORDS.replace("DIGITS", str(digits))), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]

    merges = [tuple(merge.split(" ")) for merge in own["merges"]]
    tokenizer = Tokenizer(models.BPE(ids, merges))
    steps: list[pre_tokenizers.PreTokenizer]
    match own.get("pre", "default"):
        case "default" | "gpt-2":
            steps = [pre_tokenizers.ByteLevel(add_prefix_space=False)]
        case "smollm":
            steps = [
                pre_tokenizers.Digits(individual_digits=True),
                pre_tokenizers.ByteLevel(add_prefix_space=False),
            ]
        case "llama-bpe" | "llama3" | "llama-v3" | "smaug-bpe":
            steps, tokenizer.model.ignore_merges = words(digits=3), True
        case "qwen2" | "deepseek-r1-qwen":
            steps, tokenizer.normalizer = words(digits=1), normalizers.NFC()
        case other:
            raise unsupported(other)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(steps), decoders.ByteLevel()
    return tokenizer


def sentencepiece(ids: dict[str, int], own: Mapping[str, Any]) -> Tokenizer:
    """SentencePiece merges the neighbours that make the best-scored piece, so merges are ranked by score."""
    best_first = sorted(ids, key=lambda piece: -own["scores"][ids[piece]])
    cuts = ((piece[:at], piece[at:]) for piece in best_first for at in range(1, len(piece)))
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    unknown = own["tokens"][own.get("unknown_token_id", 0)]
    tokenizer = Tokenizer(models.BPE(ids, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True))
    prefix = "▁" if own.get("add_space_prefix", True) else ""
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend(prefix), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Metaspace(prepend_scheme="always" if prefix else "never")
    return tokenizer
