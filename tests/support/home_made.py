"""Models as their trainers write them, in plain torch: the oracles for training checkpoints."""

from dataclasses import dataclass

import torch
from torch import nn
from torch.nn import functional


@dataclass
class Config:
    vocab_size: int = 403
    block_size: int = 64
    n_layer: int = 2
    n_head: int = 3
    n_embd: int = 42
    bias: bool = True


def attend(queries, keys, values):
    """Each is [batch, positions, heads, width]."""
    heads = [each.transpose(1, 2) for each in (queries, keys, values)]
    mixed = functional.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True)
    return mixed.transpose(1, 2).flatten(2)


def linears(bias=False, **shapes):
    return nn.ModuleDict({name: nn.Linear(*shape, bias=bias) for name, shape in shapes.items()})


def swiglu_weights(width):
    return linears(w1=(width, 77), w3=(width, 77), w2=(77, width))


def swiglu(weights, x):
    return weights.w2(functional.silu(weights.w1(x)) * weights.w3(x))


class NanoGpt(nn.Module):
    def __init__(self, config):
        super().__init__()
        self.config, width = config, config.n_embd
        self.transformer = nn.ModuleDict(
            {
                "wte": nn.Embedding(config.vocab_size, width),
                "wpe": nn.Embedding(config.block_size, width),
                "h": nn.ModuleList(self.new_block(width) for _ in range(config.n_layer)),
                "ln_f": self.new_norm(width),
            }
        )
        self.lm_head = nn.Linear(width, config.vocab_size, bias=False)
        self.transformer.wte.weight = self.lm_head.weight
        nn.init.normal_(self.transformer.wpe.weight, std=0.1)

    def new_block(self, width):
        attention = linears(self.config.bias, c_attn=(width, 3 * width), c_proj=(width, width))
        norms = {"ln_1": self.new_norm(width), "ln_2": self.new_norm(width)}
        return nn.ModuleDict({"attn": attention, **norms, **self.new_mlp(width)})

    def new_norm(self, width):
        return nn.LayerNorm(width, bias=self.config.bias)

    def new_mlp(self, width):
        return {"mlp": linears(self.config.bias, c_fc=(width, 4 * width), c_proj=(4 * width, width))}

    def mlp(self, block, x):
        return block.mlp.c_proj(functional.gelu(block.mlp.c_fc(x)))

    def hidden(self, x):
        if "wpe" in self.transformer:
            x = x + self.transformer.wpe.weight[: x.shape[1]]
        for block in self.transformer.h:
            qkv = block.attn.c_attn(block.ln_1(x)).unflatten(2, (3, self.config.n_head, -1))
            x = x + block.attn.c_proj(attend(*qkv.unbind(2)))
            x = x + self.mlp(block, block.ln_2(x))
        return self.transformer.ln_f(x)

    def forward(self, ids):
        return self.lm_head(self.hidden(self.transformer.wte(ids)))


class SmolGpt(NanoGpt):
    def new_norm(self, width):
        return nn.RMSNorm(width)

    def new_mlp(self, width):
        return {"ffd": swiglu_weights(width)}

    def mlp(self, block, x):
        return swiglu(block.ffd, x)


class LastOnly(NanoGpt):
    """Returns what nanoGPT does, and has a twist that the built-in decoder lacks."""

    def mlp(self, block, x):
        return block.mlp.c_proj(block.mlp.c_fc(x).relu().square())

    def forward(self, ids, targets=None):
        assert ids.shape[1] <= self.config.block_size
        return super().forward(ids)[:, -1:], None


class Speaker(NanoGpt):
    """Takes [batch, 1 + 2 codebooks, positions]. Each codebook has 5 codes, with embeddings of their own."""

    def __init__(self, config):
        super().__init__(config)
        self.code_embedding, self.code_head = nn.Embedding(10, config.n_embd), nn.Linear(config.n_embd, 10)

    def forward(self, rows):
        hidden = self.hidden(self.transformer.wte(rows[:, 0]) + self.code_embedding(rows[:, 1:]).sum(1) / 5)
        return self.lm_head(hidden), self.code_head(hidden).unflatten(2, (2, 5))


class DecidedSpeaker(Speaker):
    """Chooses its codes itself, for the last position, and returns them with their offsets."""

    def forward(self, rows):
        logits, codes = super().forward(rows)
        return logits[:, -1], codes[:, -1].argmax(-1) + torch.tensor([0, 5])


class Llama2c(nn.Module):
    def __init__(self, dim, n_layers, n_heads, n_kv_heads, vocab_size, max_seq_len):
        super().__init__()
        self.head_width, shared = dim // n_heads, dim // n_heads * n_kv_heads
        self.tok_embeddings, self.norm = nn.Embedding(vocab_size, dim), nn.RMSNorm(dim, 1e-5)
        self.output = nn.Linear(dim, vocab_size, bias=False)
        self.tok_embeddings.weight = self.output.weight
        self.layers = nn.ModuleList(
            nn.ModuleDict(
                {
                    "attention": linears(wq=(dim, dim), wk=(dim, shared), wv=(dim, shared), wo=(dim, dim)),
                    "feed_forward": swiglu_weights(dim),
                    "attention_norm": nn.RMSNorm(dim, 1e-5),
                    "ffn_norm": nn.RMSNorm(dim, 1e-5),
                }
            )
            for _ in range(n_layers)
        )

    def forward(self, ids):
        speeds = 10_000 ** (-torch.arange(0, self.head_width, 2) / self.head_width)
        turns = torch.exp(1j * torch.arange(ids.shape[1])[:, None, None] * speeds)
        x = self.tok_embeddings(ids)
        for layer in self.layers:
            normed = layer.attention_norm(x)
            q, k, v = (
                layer.attention[w](normed).unflatten(2, (-1, self.head_width)) for w in ("wq", "wk", "wv")
            )
            q, k = (
                torch.view_as_real(torch.complex(y[..., ::2], y[..., 1::2]) * turns).flatten(3)
                for y in (q, k)
            )
            x = x + layer.attention.wo(attend(q, k, v))
            x = x + swiglu(layer.feed_forward, layer.ffn_norm(x))
        return self.output(self.norm(x))
