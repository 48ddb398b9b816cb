"""The pre-tokenizers that a GGUF file can name. It stores only the name, so the rules are kept here."""

from typing import NamedTuple

from engine.loading.tokenizers.pipelines import (
    CONTRACTION,
    GPT2_WORDS,
    LEADING_SYMBOL,
    QWEN2_WORDS,
    QWEN3_5_WORDS,
    WHITESPACE,
    word_pattern,
)


class Splitting(NamedTuple):
    patterns: list[str]
    nfc: bool = False
    ignores_merges: bool = False  # a word that is in the vocabulary is one token, whatever the merges make
    adds_bos: bool = False  # unless the file says otherwise


def cased_word_pattern(digits: int, ending: str = "") -> str:
    """GPT-4o's way to split a text, in which a capital letter starts a new word."""
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    word = f"{LEADING_SYMBOL}{upper}*{lower}+{ending}"
    capitals = f"{LEADING_SYMBOL}{upper}+{lower}*{ending}"
    number = rf"\p{{N}}{{1,{digits}}}"
    return "|".join([word, capitals, number, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", WHITESPACE])


LINE_BREAK = r"[\r\n]"
# The first range is DeepSeek's own, and takes in far more than the CJK scripts that it was meant for.
DEEPSEEK_CJK = "[\u0800-\u9fa5\uac00-\ud7ff]+"
# DeepSeek LLM's letters are those that have a case, but for these.
DEEPSEEK_OMITTED = (
    "\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8f\u2d00-\u2d2f\ua790-\ua7ff\uab30-\uab6f"
    "\U00010570-\U000105bf\U00010d40-\U00010d8f\U00016e40-\U0001dfff"
)
DEEPSEEK_LLM = [
    LINE_BREAK,
    rf"\s?[\p{{Lu}}\p{{Ll}}\p{{Lt}}&&[^{DEEPSEEK_OMITTED}]]+",
    "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
    r"\s+$",
    DEEPSEEK_CJK,
    r"\p{N}+",
]
DEEPSEEK_CODER = [LINE_BREAK, r"\s?\p{L}+", r"\s?\p{P}+", DEEPSEEK_CJK, r"\p{N}"]
DEEPSEEK_V3_WORDS = [
    r"[!-/:-@\[-`{-~][A-Za-z]+",
    r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
    r" ?[\p{P}\p{S}]+[\r\n]*",
    WHITESPACE,
]
DEEPSEEK_V3 = [r"\p{N}{1,3}", "[\u4e00-\u9fa5\u3040-\u30ff]+", "|".join(DEEPSEEK_V3_WORDS)]

GPT4_WORDS = word_pattern(digits=3)
NAMES_AND_RULES = [
    (("default", "gpt-2", "phi-2", "olmo", "granite-docling"), Splitting([GPT2_WORDS])),
    (("smollm", "starcoder", "refact"), Splitting([r"\p{N}", GPT2_WORDS])),  # Granite 3 names refact
    (("dbrx",), Splitting([GPT4_WORDS])),  # Granite 4 and OLMo 3
    (("smaug-bpe",), Splitting([GPT4_WORDS], ignores_merges=True)),
    (
        ("llama-bpe", "llama3", "llama-v3", "falcon3", "lfm2"),
        Splitting([GPT4_WORDS], ignores_merges=True, adds_bos=True),
    ),
    (("qwen2", "deepseek-r1-qwen"), Splitting([QWEN2_WORDS], nfc=True)),
    (("qwen35",), Splitting([QWEN3_5_WORDS], nfc=True)),
    (("gpt-4o",), Splitting([cased_word_pattern(digits=3, ending=f"{CONTRACTION}?")])),  # Phi-4-mini
    (("tekken", "pixtral"), Splitting([cased_word_pattern(digits=1)], ignores_merges=True, adds_bos=True)),
    (("deepseek-llm",), Splitting(DEEPSEEK_LLM)),
    (("deepseek-coder",), Splitting(DEEPSEEK_CODER)),
    (("deepseek-v3",), Splitting(DEEPSEEK_V3)),
]
SPLITTINGS = {name: rules for names, rules in NAMES_AND_RULES for name in names}
