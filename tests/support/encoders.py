"""Tiny random embedders and cross-encoders, saved by transformers and by sentence-transformers."""

import queue
from functools import cache

import numpy
import tokenizers
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import normalizers, pre_tokenizers, processors, trainers

from engine import Failed, Pooled, Request
from tests.support.models import EAGER, PROSE, byte_level_tokenizer, perturbed, random_model, save_model

TEXTS = [
    "Hello",
    "The Value of an EXPRESSION, naïvely.",
    "  spaced \t out\ntext ",
    "東京 and 😀",
    PROSE[:90],
    PROSE[1000:1800],
]
# Nothing here is a multiple of a vector, a panel or a group, and the window is more than one segment.
SHAPE = {
    "hidden_size": 66, "intermediate_size": 141, "num_hidden_layers": 2, "num_attention_heads": 3,
    "max_position_embeddings": 402,
}  # fmt: skip
CHANGES = {
    "distilbert": {"hidden_dim": 141},
    "xlm-roberta": {"type_vocab_size": 1},
    "electra": {"embedding_size": 20},
}


@cache
def word_pieces():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece())
    tokenizer.normalizer = normalizers.BertNormalizer()
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    markers = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    # The trainer breaks ties at random, so it is given no merges to choose.
    tokenizer.train_from_iterator(
        [PROSE[:50_000]], trainers.WordPieceTrainer(vocab_size=1, special_tokens=markers)
    )
    words = sorted({word for word in PROSE[:3000].lower().split() if word.isalpha()})
    pieces = [*markers, *sorted({*tokenizer.get_vocab(), *words} - set(markers))]
    return {piece: number for number, piece in enumerate(pieces)}


def tokenizer_for(family):
    if family in ("bert", "distilbert", "electra"):
        return transformers.BertTokenizer(vocab=word_pieces())
    markers = [(marker, 0.0) for marker in ("<s>", "<pad>", "</s>", "<unk>", "<mask>")]
    words = [(f"▁{word}", -5.0) for word in sorted(set(PROSE[:3000].split()))]
    letters = [(letter, -9.0) for letter in sorted({*PROSE[:50_000], "▁", "<", ">"} - {" "})]
    return transformers.XLMRobertaTokenizer(vocab=markers + words + letters)


def save_encoder(folder, family="bert", auto_class=transformers.AutoModel, tokenizer=None, **changes):
    torch.manual_seed(0)
    tokenizer = tokenizer or tokenizer_for(family)
    shape = SHAPE | {"vocab_size": len(tokenizer)} | CHANGES.get(family, {}) | changes
    config = transformers.AutoConfig.for_model(family, **shape)
    perturbed(auto_class.from_config(config, **EAGER)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_reranker(folder, family="bert", **changes):
    auto_class = transformers.AutoModelForSequenceClassification
    return save_encoder(folder, family, auto_class, **{"num_labels": 1} | changes)


def save_decoder(folder, family="qwen3", **changes):
    """As Qwen3's embedders are: saved without a head, and with an end token after every text."""
    tokenizer = byte_level_tokenizer()
    tokenizer.post_processor = processors.TemplateProcessing(
        "$A <|endoftext|>", special_tokens=[("<|endoftext|>", 0)]
    )
    save_model(folder, random_model(family, **changes).base_model, template=None, tokenizer=tokenizer)
    settings = transformers.PreTrainedTokenizerFast.from_pretrained(folder, pad_token="<|endoftext|>")
    settings.save_pretrained(folder)
    return folder


def save_embedder(folder, body=None, mode="mean", further=None, max_tokens=400, **settings):
    """`body` is a folder that transformers has saved. By default, the vectors are normalised."""
    body = modules.Transformer(str(body or save_encoder(folder / "body")), max_seq_length=max_tokens)
    pooling = modules.Pooling(body.get_embedding_dimension(), mode)
    further = [modules.Normalize()] if further is None else further
    model = SentenceTransformer(modules=[body, pooling, *further], device="cpu", **settings)
    model.save(str(folder), create_model_card=False)
    return folder


def vectors(engine, framed, **fields):
    events, found = queue.Queue(), {}
    framed = list(framed)
    segments = [each.second_segment for each in framed]
    engine.submit(
        Request(prompts=[each.tokens for each in framed], second_segments=segments, **fields), events.put
    )
    while len(found) < len(framed):
        event = events.get(timeout=60)
        assert not isinstance(event, Failed), event.message
        if isinstance(event, Pooled):
            found[event.index] = event.vector
    return numpy.array([found[index] for index in range(len(framed))])


def embed(engine, texts, **fields):
    return vectors(engine, [engine.model.framing.single(text, 10**6) for text in texts], **fields)


def cosines(a, b):
    return (a * b).sum(axis=1) / numpy.linalg.norm(a, axis=1) / numpy.linalg.norm(b, axis=1)
