"""LoRA adapters that the real PEFT builds and saves. Its own forward pass is the oracle."""

import json
import warnings

import peft
import torch
import transformers

from engine.batch import Batch
from engine.sequence import Sequence
from tests.support.models import EAGER, span_of


def save_adapter(folder, base, seed=1, resize=None, loader=transformers.AutoModelForCausalLM, **options):
    """`base` is a folder."""
    torch.manual_seed(seed)
    model = loader.from_pretrained(base, **EAGER)
    if resize:
        model.resize_token_embeddings(resize, mean_resizing=False)
    return perturbed_adapter(model, folder, **options)


def perturbed_adapter(model, folder, **options):
    """Returns PEFT's model, in which everything trainable has moved from its start."""
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        model = peft.get_peft_model(
            model, peft.LoraConfig(**{"r": 3, "target_modules": "all-linear"} | options)
        )
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                weight += torch.randn_like(weight) * (0.03 if "embedding_" in name else 0.06)
        model.save_pretrained(folder)
    return model.eval()


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def mixed_logits(engine, prompts):
    """Each model's logits for its own prompt, from one step in which they all run."""
    spans = [
        span_of(
            tokens,
            0,
            [4 * adapter + i for i in range(4)],
            len(tokens),
            Sequence(tokens, model_index=adapter),
            adapter,
        )
        for adapter, tokens in enumerate(prompts)
    ]
    logits = engine.runner.forward(Batch(spans)).clone()
    return logits.split([len(tokens) for tokens in prompts])
