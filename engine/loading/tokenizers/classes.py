"""What transformers' tokenizer classes do, and which of them `AutoTokenizer` picks for a folder.

Such a class takes only the pieces and the merges from the files. Its own rules replace the rest of a
`tokenizer.json`.
"""

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

from tokenizers import models

from engine.loading.tokenizers import pipelines
from engine.loading.tokenizers.pipelines import Pipeline

Settings = Mapping[str, Any]  # of tokenizer_config.json


class TokenizerClass(NamedTuple):
    pipeline: Callable[[Settings], Pipeline]
    is_byte_level: bool
    default_tokens: Mapping[str, str]
    model: type[models.Model] = models.BPE


def byte_level_class(patterns: list[str], nfc: bool, **default_tokens: str) -> TokenizerClass:
    def pipeline(settings: Settings) -> Pipeline:
        return pipelines.byte_level(patterns, nfc, prefix_space=bool(settings.get("add_prefix_space")))

    return TokenizerClass(pipeline, True, default_tokens)


def llama_pipeline(settings: Settings) -> Pipeline:
    if settings.get("add_prefix_space") is False:
        return pipelines.metaspace("never")
    return pipelines.metaspace("always" if settings.get("legacy") else "first")


def bert_pipeline(settings: Settings) -> Pipeline:
    return pipelines.word_pieces(
        lowercase=bool(settings.get("do_lower_case", True)),
        splits_chinese=bool(settings.get("tokenize_chinese_chars", True)),
        strips_accents=settings.get("strip_accents"),
    )


def xlm_roberta_pipeline(settings: Settings) -> Pipeline:
    return pipelines.metaspace_words("never" if settings.get("add_prefix_space") is False else "always")


END = "<|endoftext|>"
gpt2_class = partial(byte_level_class, [], bos_token=END, eos_token=END, unk_token=END)
qwen_class = partial(byte_level_class, nfc=True, eos_token=END, unk_token=END, pad_token=END)
LLAMA_TOKENS = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
GEMMA_TOKENS = {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}
BERT_TOKENS = {f"{name}_token": f"[{name.upper()}]" for name in ("unk", "sep", "pad", "cls", "mask")}
BERT = TokenizerClass(bert_pipeline, False, BERT_TOKENS, models.WordPiece)
CLASSES = {
    "BertTokenizer": BERT,
    "DistilBertTokenizer": BERT,
    "XLMRobertaTokenizer": TokenizerClass(xlm_roberta_pipeline, False, LLAMA_TOKENS, models.Unigram),
    "GPT2Tokenizer": gpt2_class(nfc=False),
    "CodeGenTokenizer": gpt2_class(nfc=False),
    "GPTNeoXTokenizer": gpt2_class(nfc=True, pad_token="<|padding|>"),
    "Qwen2Tokenizer": qwen_class([pipelines.QWEN2_WORDS]),
    "Qwen3_5Tokenizer": qwen_class([pipelines.QWEN3_5_WORDS]),
    "LlamaTokenizer": TokenizerClass(llama_pipeline, False, LLAMA_TOKENS),
    "GemmaTokenizer": TokenizerClass(lambda _: pipelines.sentencepiece(False), False, GEMMA_TOKENS),
}

# The model types that have a class when their files name none.
USUAL_FOR = {
    "BertTokenizer": ("bert", "distilbert", "electra"),
    "XLMRobertaTokenizer": ("xlm-roberta",),
    "GPT2Tokenizer": ("gpt2", "gpt_neo", "gptj", "codegen", "opt", "phi", "starcoder2"),
    "GPTNeoXTokenizer": ("gpt_neox", "mamba", "mamba2", "falcon_mamba", "mpt", "olmo", "olmoe", "rwkv"),
    "Qwen2Tokenizer": ("qwen2", "qwen2_moe", "qwen3", "qwen3_moe", "qwen3_next"),
    "Qwen3_5Tokenizer": ("qwen3_5", "qwen3_5_text", "qwen3_5_moe", "qwen3_5_moe_text"),
    "GemmaTokenizer": ("gemma", "gemma2", "gemma3", "gemma3_text", "gemma3n", "gemma3n_text"),
}
# These often name the wrong class, so they always get their usual one.
ALWAYS_USUAL = ("qwen2", "qwen3_5", "qwen3_5_moe", "qwen3_5_moe_text")
# These get no class, whichever they name: their files are run as they are.
CLASSLESS = (
    "ernie4_5", "ernie4_5_moe", "flex_olmo", "glm", "glm4", "glm4_moe", "gpt_bigcode", "granite",
    "granitemoe", "granitemoehybrid", "granitemoeshared", "jamba", "minicpm3", "ministral", "ministral3",
    "mistral", "mistral3", "mixtral", "nemotron", "olmo2", "olmo3", "olmo_hybrid", "persimmon", "phi3",
    "phimoe", "stablelm",
)  # fmt: skip


def declared_class(settings: Settings, model_config: Mapping[str, Any]) -> str:
    name = settings.get("tokenizer_class") or model_config.get("tokenizer_class") or ""
    return str(name).removesuffix("Fast")


def choose_class(settings: Settings, model_config: Mapping[str, Any]) -> TokenizerClass | None:
    model_type = model_config.get("model_type")
    if model_type in CLASSLESS:
        return None
    name = declared_class(settings, model_config)
    if not name or model_type in ALWAYS_USUAL:
        name = next((usual for usual, types in USUAL_FOR.items() if model_type in types), "")
    return CLASSES.get(name)
