"""The steps around a tokenizer's model: how a text is normalised and split, and how pieces are joined."""

from collections.abc import Iterable, Mapping
from typing import NamedTuple

from tokenizers import Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers

CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
LEADING_SYMBOL = r"[^\r\n\p{L}\p{N}]?"
WHITESPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def word_pattern(digits: int, letters: str = r"\p{L}") -> str:
    """GPT-4's way to split a text. Its variants differ in how many digits they group, and in the letters."""
    word = rf"{LEADING_SYMBOL}[{letters}]+"
    number = rf"\p{{N}}{{1,{digits}}}"
    symbols = rf" ?[^\s{letters}\p{{N}}]+[\r\n]*"
    return "|".join([CONTRACTION, word, number, symbols, WHITESPACE])


GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
QWEN2_WORDS = word_pattern(digits=1)
QWEN3_5_WORDS = word_pattern(digits=1, letters=r"\p{L}\p{M}")


class Pipeline(NamedTuple):
    normalizer: normalizers.Normalizer | None
    pre_tokenizer: pre_tokenizers.PreTokenizer | None
    decoder: decoders.Decoder

    def around(self, model: models.Model) -> Tokenizer:
        tokenizer = Tokenizer(model)
        tokenizer.normalizer = self.normalizer
        tokenizer.pre_tokenizer = self.pre_tokenizer
        tokenizer.decoder = self.decoder
        return tokenizer


def byte_level(patterns: Iterable[str], nfc: bool = False, prefix_space: bool = False) -> Pipeline:
    """Each pattern splits further what those before it have made. With none, GPT-2's own applies."""
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in patterns]
    to_bytes = pre_tokenizers.ByteLevel(add_prefix_space=prefix_space, use_regex=not splits)
    normalizer = normalizers.NFC() if nfc else None
    return Pipeline(normalizer, pre_tokenizers.Sequence([*splits, to_bytes]), decoders.ByteLevel())


def metaspace(prepend_scheme: str) -> Pipeline:
    """A space goes before the `first` stretch of text, `always` after a marker too, or `never`."""
    step = pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme, split=False)
    return Pipeline(None, step, decoders.Metaspace(prepend_scheme=prepend_scheme))


def sentencepiece(prefix_space: bool) -> Pipeline:
    """As SentencePiece does it. Unlike `metaspace`, it also puts a space before one that is there."""
    if not prefix_space:
        return Pipeline(normalizers.Replace(" ", "▁"), None, decoders.Metaspace(prepend_scheme="never"))
    normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    return Pipeline(normalizer, None, decoders.Metaspace(prepend_scheme="always"))


def metaspace_words(prepend_scheme: str) -> Pipeline:
    """Any run of whitespace is one space."""
    steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=prepend_scheme)]
    return Pipeline(None, pre_tokenizers.Sequence(steps), decoders.Metaspace(prepend_scheme=prepend_scheme))


def word_pieces(lowercase: bool, splits_chinese: bool, strips_accents: bool | None) -> Pipeline:
    """BERT's. Unless `strips_accents` says otherwise, accents go if the text is lowercased."""
    normalizer = normalizers.BertNormalizer(
        handle_chinese_chars=splits_chinese, strip_accents=strips_accents, lowercase=lowercase
    )
    return Pipeline(normalizer, pre_tokenizers.BertPreTokenizer(), decoders.WordPiece())


def parse_merges(lines: Iterable[str]) -> list[tuple[str, str]]:
    pairs = (line.split(" ") for line in lines)
    return [(left, right) for left, right in pairs]


def ranked_bpe(ids: Mapping[str, int], best_first: Iterable[str], unknown: str) -> models.BPE:
    """SentencePiece stores no merges. It joins whichever neighbours make the best piece."""
    cuts = ((piece[:at], piece[at:]) for piece in best_first for at in range(1, len(piece)))
    merges = [(left, right) for left, right in cuts if left in ids and right in ids]
    return models.BPE(dict(ids), merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
