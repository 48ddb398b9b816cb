"""The classes of styles.py as checkpoints to serve, and as their own oracles."""

import torch

from engine.backends.fallback.module import logits_in
from tests.support import styles
from tests.support.checkpoints import save_checkpoint

TRACED = [
    "HeadByHead", "TorchLayers", "MultiheadModule", "ComplexRotary", "Einsums", "Alibi", "Windowed",
    "Oddities", "ReadsItsWeights", "NoAttention",
]  # fmt: skip


def saved(folder, name, **shape):
    """The class with random weights, and the arguments that serve it."""
    torch.manual_seed(0)
    model = getattr(styles, name)(styles.Shape(**shape)).eval()
    return model, {"model": save_checkpoint(folder, model), "model_class": f"{styles.__file__}:{name}"}


@torch.no_grad()
def own_logits(model, tokens):
    """Each position's, from a call on just the tokens up to it."""
    ends = range(1, len(tokens) + 1)
    return torch.stack([logits_in(model(torch.tensor([tokens[:end]])), end)[-1] for end in ends])
