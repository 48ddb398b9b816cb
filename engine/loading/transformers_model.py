"""Loads an architecture that is not built in, through the optional transformers extra."""

from importlib.util import find_spec
from typing import Any

import torch

from engine.errors import LoadError
from engine.loading.checkpoint import TransformersNetwork
from engine.loading.placement import Placement, check_fits
from engine.loading.tensors import open_weights
from engine.models.weights import name_some

# The keys of transformers' loading report, and what each says about the weights.
FAULTS = {
    "missing_keys": "lack the",
    "unexpected_keys": "hold an unexpected",
    "mismatched_keys": "have another shape for the",
}


def load_pretrained(network: TransformersNetwork, placement: Placement) -> Any:
    check_known(network.model_type)
    import transformers

    check_fits(sum(read().numel() for read in open_weights(network.files).values()), placement)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            network.files[0].parent,
            dtype=getattr(torch, placement.precision),
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the report names them
        )
    except Exception as error:
        raise LoadError(f"transformers cannot load the model: {' '.join(str(error).split())[:300]}") from None
    model, report = loaded
    for key, fault in FAULTS.items():
        if names := [name if isinstance(name, str) else name[0] for name in report[key]]:
            raise LoadError(
                f"The weights {fault} tensor {name_some(names)}. Check that the config belongs to them."
            )
    return model.to(placement.device).eval()


def check_known(model_type: str) -> None:
    if not find_spec("transformers"):
        raise LoadError(
            f"The architecture {model_type!r} is not built in. Install the transformers extra, "
            "or name the model's class with --model-class."
        )
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise LoadError(
            f"The architecture {model_type!r} is unknown as a language model, to transformers too. "
            "Name the model's class with --model-class."
        )
