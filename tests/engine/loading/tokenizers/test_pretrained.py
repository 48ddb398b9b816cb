"""Each way in which a tokenizer is saved, against transformers' `AutoTokenizer` on the same folder."""

import json

import pytest
import tokenizers
import transformers
from tokenizers import normalizers, processors

from engine import LoadError
from engine.loading.hub.locate import locate_tokenizer
from engine.loading.tokenizers.files import read_vocabulary
from tests.support.checkpoints import sentencepiece_model
from tests.support.models import REAL_MODEL, metaspace_tokenizer
from tests.support.splitting import TEXTS, unsplit_bpe


def write_vocabulary(folder, form):
    if form == "byte-level json":
        unsplit_bpe().save(str(folder / "tokenizer.json"))
    elif form == "vocab and merges":
        unsplit_bpe().model.save(str(folder))
    elif form == "sentencepiece":
        (folder / "tokenizer.model").write_bytes(sentencepiece_model(markers=()))
    elif form == "sentencepiece with markers":
        (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    else:  # as transformers 4 saved Llama 2's
        tokenizer = metaspace_tokenizer()
        tokenizer.pre_tokenizer = None
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        tokenizer.post_processor = processors.TemplateProcessing(
            "<|im_start|> $A", special_tokens=[("<|im_start|>", 1)]
        )
        tokenizer.save(str(folder / "tokenizer.json"))


def write_folder(folder, form, model_type, **files):
    write_vocabulary(folder, form)
    for name, content in {"config": {"model_type": model_type}, **files}.items():
        (folder / f"{name}.json").write_text(json.dumps(content))
    return folder


def assert_same_as_transformers(folder):
    vocabulary, theirs = read_vocabulary(folder), transformers.AutoTokenizer.from_pretrained(folder)
    ours = vocabulary.tokenizer
    for text in TEXTS:
        assert ours.start + ours.encode(text) == theirs.encode(text), text
    assert ours.size == len(theirs)
    assert theirs.special_tokens_map.items() <= vocabulary.conventions.named_tokens.items()
    assert ("bos_token" in vocabulary.conventions.named_tokens) == bool(theirs.bos_token or ours.start)
    return ours


@pytest.mark.parametrize("form", ["byte-level json", "vocab and merges"])
@pytest.mark.parametrize(
    ("model_type", "name", "settings"),
    [
        ("gpt2", None, {}),
        ("gpt2", "GPT2Tokenizer", {"add_prefix_space": True}),
        ("opt", "GPT2Tokenizer", {"add_bos_token": True, "bos_token": "<|im_end|>"}),
        ("llama", "GPT2TokenizerFast", {"bos_token": None}),
        ("phi", "CodeGenTokenizer", {}),
        ("gpt_neox", "GPTNeoXTokenizer", {}),
        ("qwen2", "LlamaTokenizerFast", {}),
        ("qwen3", None, {"add_prefix_space": True}),
        ("llama", "Qwen2Tokenizer", {"unk_token": None}),
        ("qwen3_5", "Qwen2Tokenizer", {}),
    ],
)
def test_byte_level_classes(tmp_path, form, model_type, name, settings):
    if (form, model_type) == ("vocab and merges", "qwen3_5"):
        pytest.skip("transformers does not read these two files for Qwen3.5")
    settings = {"tokenizer_class": name, **settings}
    assert_same_as_transformers(write_folder(tmp_path, form, model_type, tokenizer_config=settings))


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("granitemoehybrid", "GPT2Tokenizer"),
        ("phi3", "GPT2Tokenizer"),
        ("olmo3", "GPT2Tokenizer"),
        ("llama", "LlamaTokenizerFast"),
        ("qwen3", "PreTrainedTokenizerFast"),
        ("llama", None),
    ],
)
def test_files_that_keep_their_own_rules(tmp_path, model_type, name):
    settings = {"tokenizer_class": name, "add_bos_token": True, "bos_token": "<|im_end|>"}
    write_folder(tmp_path, "byte-level json", model_type, tokenizer_config=settings)
    assert assert_same_as_transformers(tmp_path).encode("the 2024") == unsplit_bpe().encode("the 2024").ids


@pytest.mark.parametrize("form", ["metaspace json", "sentencepiece"])
@pytest.mark.parametrize(
    ("model_type", "name"),
    [("llama", "LlamaTokenizer"), ("mistral", "LlamaTokenizer"), ("gemma3_text", "GemmaTokenizer")],
)
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"legacy": True, "add_bos_token": True},
        {"legacy": False, "add_bos_token": False},
        {"add_prefix_space": False},
    ],
)
def test_sentencepiece_classes(tmp_path, form, model_type, name, settings):
    settings = {"tokenizer_class": name, **settings}
    assert_same_as_transformers(write_folder(tmp_path, form, model_type, tokenizer_config=settings))


@pytest.mark.parametrize("model_type", ["llama", "mistral"])
def test_user_defined_pieces(tmp_path, model_type):
    settings = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
    write_folder(tmp_path, "sentencepiece with markers", model_type, tokenizer_config=settings)
    assert "<|user|>" in assert_same_as_transformers(tmp_path).added


def declarations(first):
    new = {"content": "<new>", "rstrip": True, "normalized": False, "special": True}
    other = {"content": "<other>", "lstrip": True, "normalized": True, "special": False}
    return {
        "decoder": {"tokenizer_config": {"added_tokens_decoder": {first + 1: other, first: new}}},
        "additional": {"tokenizer_config": {"additional_special_tokens": ["<other>", "<new>"]}},
        "extra list": {"tokenizer_config": {"extra_special_tokens": ["<new>"], "pad_token": "<other>"}},
        "extra names": {"tokenizer_config": {"extra_special_tokens": {"image_token": "<new>"}}},
        "named": {
            "tokenizer_config": {
                "image_token": "<image>",
                "pad_token": "<other>",
                "eos_token": {"__type": "AddedToken", **new},
            }
        },
        "added_tokens": {"added_tokens": {"<other>": first + 1, "<new>": first}},
        "map": {
            "tokenizer_config": {"eos_token": "<image>"},
            "special_tokens_map": {"eos_token": new, "additional_special_tokens": ["<other>"]},
        },
    }


@pytest.mark.parametrize("way", declarations(0))
@pytest.mark.parametrize(
    ("form", "model_type", "name", "size"),
    [
        ("byte-level json", "llama", "PreTrainedTokenizerFast", unsplit_bpe),
        ("vocab and merges", "gpt2", "GPT2Tokenizer", unsplit_bpe),
        ("metaspace json", "phi3", "LlamaTokenizer", metaspace_tokenizer),
        ("sentencepiece", "llama", "LlamaTokenizer", None),
    ],
)
def test_tokens_that_only_another_file_declares(tmp_path, way, form, model_type, name, size):
    if (form, way) == ("sentencepiece", "map"):
        pytest.skip("transformers loses the map's additional tokens when it converts the model")
    files = declarations(size().get_vocab_size() if size else 403)[way]
    files["tokenizer_config"] = {"tokenizer_class": name, **files.get("tokenizer_config", {})}
    assert "<new>" in assert_same_as_transformers(write_folder(tmp_path, form, model_type, **files)).added


def test_a_file_that_is_named_itself_keeps_its_own_rules(tmp_path):
    write_folder(tmp_path, "byte-level json", "qwen2")
    ours = read_vocabulary(tmp_path / "tokenizer.json").tokenizer
    assert [ours.encode(text) for text in TEXTS] == [unsplit_bpe().encode(text).ids for text in TEXTS]


def test_an_ordinary_character_that_pads_still_shows_in_replies(tmp_path):
    write_folder(tmp_path, "vocab and merges", "gpt2", tokenizer_config={"pad_token": "!"})
    ours = assert_same_as_transformers(tmp_path)
    assert ours.reply_bytes(ours.added["!"], visible_special_tokens=()) == b"!"


def test_vocab_and_merges_with_no_config_are_split_as_gpt2_splits(tmp_path):
    theirs = tokenizers.ByteLevelBPETokenizer(*unsplit_bpe().model.save(str(tmp_path)))
    ours = read_vocabulary(tmp_path).tokenizer
    assert [ours.encode(text) for text in TEXTS] == [theirs.encode(text).ids for text in TEXTS]


@pytest.mark.parametrize(("model_type", "name"), [("llama", "NovelTokenizer"), ("granite", "GPT2Tokenizer")])
def test_vocab_and_merges_of_unknown_rules_are_refused(tmp_path, model_type, name):
    write_folder(tmp_path, "vocab and merges", model_type, tokenizer_config={"tokenizer_class": name})
    with pytest.raises(LoadError, match="do not say how this model splits"):
        read_vocabulary(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["ibm-granite/granite-4.0-350m", "openai-community/gpt2"])
def test_real_tokenizers(name):
    assert_same_as_transformers(locate_tokenizer(name))


@pytest.mark.slow
def test_smollm2_splits_off_digits_as_it_did_in_training():
    folder = locate_tokenizer(REAL_MODEL)
    ours, saved = (
        read_vocabulary(folder).tokenizer,
        tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")),
    )
    texts = [*TEXTS, "Steps:\n\n1. Mix  2 eggs"]
    assert [ours.encode(text) for text in texts] == [saved.encode(text).ids for text in texts]
