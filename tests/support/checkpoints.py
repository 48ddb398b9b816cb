"""Saves and trains home-made models."""

import dataclasses
import io
import pickle
from functools import cache

import sentencepiece
import torch
from torch.nn.functional import cross_entropy

from tests.support import home_made
from tests.support.models import PROSE, VOCABULARY, byte_level_json

TURN_MARKERS = ("<|system|>", "<|user|>", "<|assistant|>", "<|endofturn|>")


def own_class(name):
    return f"{home_made.__file__}:{name}"


@cache
def sentencepiece_model(markers=TURN_MARKERS, **options):
    model = io.BytesIO()
    sentences = [PROSE[at : at + 200] for at in range(0, 40_000, 200)] + ["Response: Instruction:"] * 200
    usual = {"normalization_rule_name": "identity", "remove_extra_whitespaces": False, "byte_fallback": True}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(sentences), model_writer=model, vocab_size=VOCABULARY, model_type="bpe",
        user_defined_symbols=list(markers), minloglevel=2, **usual | options,
    )  # fmt: skip
    return model.getvalue()


def sentencepiece_processor(*markers, **options):
    return sentencepiece.SentencePieceProcessor(model_proto=sentencepiece_model(*markers, **options))


def write_tokenizer(folder, kind, characters=""):
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "json":
        (folder / "tokenizer.json").write_text(byte_level_json())
    elif kind == "sentencepiece":
        (folder / "tokenizer.model").write_bytes(sentencepiece_model())
    elif kind == "characters":
        table = {character: token for token, character in enumerate(characters)}
        (folder / "meta.pkl").write_bytes(pickle.dumps({"vocab_size": len(table), "stoi": table}))


def save_checkpoint(folder, model, /, tokenizer="json", prefix="_orig_mod.", **entries):
    write_tokenizer(folder, tokenizer)
    state = {prefix + name: tensor for name, tensor in model.state_dict().items()}
    entries = entries or {"model_args": dataclasses.asdict(model.config)}
    optimizer = torch.optim.AdamW(model.parameters()).state_dict()
    torch.save({"model": state, "optimizer": optimizer, "iter_num": 7, **entries}, folder / "ckpt.pt")
    return folder / "ckpt.pt"


def train(kind, examples, **config):
    """Until it knows its examples by heart. Each is token ids, or for a speaker, rows of them."""
    torch.manual_seed(0)
    model = kind(home_made.Config(**config))
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    for _ in range(150):
        optimizer.zero_grad()
        for example in map(torch.tensor, examples):
            if example.dim() == 1:
                cross_entropy(home_made.NanoGpt.forward(model, example[None])[0, :-1], example[1:]).backward()
                continue
            logits, codes = model(example[None])
            loss = cross_entropy(codes[0, :-1].flatten(0, 1), example[1:, 1:].T.flatten() % 5)
            (loss + cross_entropy(logits[0, :-1], example[0, 1:])).backward()
        optimizer.step()
    return model.eval()
