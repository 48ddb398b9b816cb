"""Runs laid out as nanochat leaves them, and a slow reference for each of its networks."""

import json
import pickle
from functools import cache
from typing import NamedTuple

import tiktoken
import torch

from engine.text.json_tokenizer import spell_bytes
from tests.support.models import MARKERS, VOCABULARY, byte_level_tokenizer

# GPT-4's pattern, but with numbers cut into runs of two digits.
PATTERN = "|".join(
    [
        r"'(?i:[sdmt]|ll|ve|re)", r"[^\r\n\p{L}\p{N}]?+\p{L}+", r"\p{N}{1,2}",
        r" ?[^\s\p{L}\p{N}]++[\r\n]*", r"\s*[\r\n]", r"\s+(?!\S)", r"\s+",
    ]
)  # fmt: skip
KINDS = ("user", "assistant", "python", "output")
SPECIAL = ["<|bos|>", *(f"<|{kind}_{end}|>" for kind in KINDS for end in ("start", "end"))]
SHAPE = {
    "sequence_len": 1000, "vocab_size": VOCABULARY, "n_layer": 5, "n_head": 4, "n_kv_head": 2, "n_embd": 72,
}  # fmt: skip


class Release(NamedTuple):
    has_lambdas: bool = True
    window: int = 500  # of a short layer, at SHAPE's sequence_len
    gate_inputs: int = 0
    gate_scale: float = 2
    rope_base: float = 1e4
    qk_scale: float = 1
    has_smear: bool = False
    cap: float = 15


RELEASES = {
    "first": Release(has_lambdas=False),
    "lambdas": Release(),
    "wide gates": Release(gate_inputs=32),
    "narrow gates": Release(True, 384, 12, 3, 1e5, 1.15),
    "newest": Release(True, 256, 12, 3, 1e5, 1.2, has_smear=True),
}
NEWEST = RELEASES["newest"]


@cache
def encoding(size=VOCABULARY):
    pieces = byte_level_tokenizer().get_vocab()
    learnt = [spell_bytes(piece) for piece in sorted(pieces, key=pieces.get) if piece not in MARKERS]
    # Merges cannot reach the last of these, and the pattern never leaves three digits together.
    tokens = list(dict.fromkeys([*learnt[:256], b"12", b"123", b"\n\n", b"zqz", *learnt[256:]]))
    ranks = {token: rank for rank, token in enumerate(tokens[: size - len(SPECIAL)])}
    special = {text: len(ranks) + index for index, text in enumerate(SPECIAL)}
    return tiktoken.Encoding("rustbpe", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)


def ids_of(text):
    """Markers in the text are tokens."""
    return encoding().encode(text, allowed_special="all")


def framed(kind, text):
    """Markers in the text are text."""
    return [*ids_of(f"<|{kind}_start|>"), *encoding().encode_ordinary(text), *ids_of(f"<|{kind}_end|>")]


def config_of(release=NEWEST, **changes):
    return SHAPE | ({"window_pattern": "SSSL"} if release.has_lambdas else {}) | changes


def random_state(release=NEWEST, seed=0, **changes):
    """nanochat starts many weights at zero, which would hide mistakes. Here none is."""
    config = config_of(release, **changes)
    layers, width = config["n_layer"], config["n_embd"]
    kv_width = width // config["n_head"] * config["n_kv_head"]
    rows = -(-VOCABULARY // 64) * 64 if release.has_lambdas else VOCABULARY
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape, spread=None):
        return torch.randn(shape, generator=generator) * (spread or shape[-1] ** -0.5)

    state = {
        "transformer.wte.weight": normal(rows, width, spread=5).bfloat16(),
        "lm_head.weight": normal(rows, width, spread=0.4),
    }
    matrices = {
        "attn.c_q": (width, width), "attn.c_k": (kv_width, width), "attn.c_v": (kv_width, width),
        "attn.c_proj": (width, width), "mlp.c_fc": (4 * width, width), "mlp.c_proj": (width, 4 * width),
    }  # fmt: skip
    for layer in range(layers):
        state |= {f"transformer.h.{layer}.{name}.weight": normal(*shape) for name, shape in matrices.items()}
    for layer in range(layers - 1, -1, -2) if release.gate_inputs else ():
        state[f"value_embeds.{layer}.weight"] = normal(rows, kv_width, spread=1).bfloat16()
        state[f"transformer.h.{layer}.attn.ve_gate.weight"] = normal(config["n_kv_head"], release.gate_inputs)
    if release.has_lambdas:
        state |= {"resid_lambdas": 1 + normal(layers, spread=0.2), "x0_lambdas": normal(layers, spread=0.5)}
    if release.has_smear:
        state["smear_gate.weight"] = normal(1, 24)
        state |= {"smear_lambda": torch.tensor([-0.7]), "backout_lambda": torch.tensor([0.4])}
    return state


def save_tokenizer(folder, size=VOCABULARY):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.pkl").write_bytes(pickle.dumps(encoding(size)))
    torch.save(torch.ones(size, dtype=torch.int32), folder / "token_bytes.pt")
    return folder


def save_run(base, run="chatsft_checkpoints/d5", step=650, release=NEWEST, state=None, **changes):
    """Returns the folder of the weights."""
    folder = base / run
    folder.mkdir(parents=True, exist_ok=True)
    save_tokenizer(base / "tokenizer")
    torch.save(state or random_state(release, **changes), folder / f"model_{step:06d}.pt")
    meta = {"step": step, "model_config": config_of(release, **changes)}
    (folder / f"meta_{step:06d}.json").write_text(json.dumps(meta))
    torch.save({"state": {0: {"exp_avg": torch.ones(3)}}}, folder / f"optim_{step:06d}_rank0.pt")
    return folder


def normed(x):
    return x / (x.square().mean(-1, keepdim=True) + torch.finfo(torch.float32).eps).sqrt()


def rotated(heads, base):
    """A head's two halves are the parts of complex numbers, which turn clockwise with the position."""
    positions, _, width = heads.shape
    angles = torch.arange(positions)[:, None, None] * base ** (-torch.arange(0, width, 2).double() / width)
    turned = torch.complex(*heads.chunk(2, dim=-1)) * torch.exp(-1j * angles)
    return torch.cat([turned.real, turned.imag], dim=-1)


def reference_logits(state, config, release, tokens):
    """The whole sequence at once, in float64."""
    weights = {name.removesuffix(".weight"): tensor.double() for name, tensor in state.items()}
    layers = config["n_layer"]
    x = normed(weights["transformer.wte"][tokens])
    if release.has_smear:
        previous = torch.cat([torch.zeros_like(x[:1]), x[:-1]])
        x = x + weights["smear_lambda"] * (x[:, :24] @ weights["smear_gate"].T).sigmoid() * previous
    embedded = x
    outputs = []
    for layer in range(layers):
        if release.has_lambdas:
            x = weights["resid_lambdas"][layer] * x + weights["x0_lambdas"][layer] * embedded
        x = x + attention(weights, layer, normed(x), config, release, tokens)
        hidden = normed(x) @ weights[f"transformer.h.{layer}.mlp.c_fc"].T
        x = x + hidden.clamp(min=0) ** 2 @ weights[f"transformer.h.{layer}.mlp.c_proj"].T
        outputs.append(x)
    if release.has_smear:
        x = x - weights["backout_lambda"] * outputs[layers // 2]
    logits = normed(x) @ weights["lm_head"][: config["vocab_size"]].T
    return (release.cap * (logits / release.cap).tanh()).float()


def attention(weights, layer, x, config, release, tokens):
    def project(name, rows):
        return rows @ weights[f"transformer.h.{layer}.attn.{name}"].T

    head_width = config["n_embd"] // config["n_head"]
    queries, keys, values = (
        project(name, x).unflatten(1, (-1, head_width)) for name in ("c_q", "c_k", "c_v")
    )
    if f"value_embeds.{layer}" in weights:
        gates = release.gate_scale * project("ve_gate", x[:, : release.gate_inputs]).sigmoid()
        values = values + gates[..., None] * weights[f"value_embeds.{layer}"][tokens].view_as(values)
    queries, keys = (release.qk_scale * normed(rotated(each, release.rope_base)) for each in (queries, keys))
    group = config["n_head"] // config["n_kv_head"]
    keys, values = (each.repeat_interleave(group, dim=1) for each in (keys, values))

    kinds = config.get("window_pattern", "L") * config["n_layer"]
    is_short = kinds[layer] == "S" and layer < config["n_layer"] - 1
    distance = torch.arange(len(x))[:, None] - torch.arange(len(x))
    is_hidden = (distance < 0) | (distance > (release.window if is_short else len(x)))
    scores = torch.einsum("qhc,khc->hqk", queries, keys) / head_width**0.5
    shares = scores.masked_fill(is_hidden, -torch.inf).softmax(-1)
    return project("c_proj", torch.einsum("hqk,khc->qhc", shares, values).flatten(1))
