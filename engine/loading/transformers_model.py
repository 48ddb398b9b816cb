"""Loads an architecture that is not built in, through the optional transformers extra."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from engine.errors import LoadError
from engine.loading.checkpoint import TransformersNetwork
from engine.loading.placement import Placement, check_fits
from engine.models.weights import check_parameters, count_values, name_some

# The keys of transformers' loading report, and what each says about the weights.
FAULTS = {
    "missing_keys": "lack the",
    "unexpected_keys": "hold an unexpected",
    "mismatched_keys": "have another shape for the",
}
# Constants that earlier releases of transformers saved with the weights, and that a model now computes.
OLD_BUFFERS = ("masked_bias", "causal_mask", "inv_freq", "position_ids", "cos_cached", "sin_cached")


def load_pretrained(network: TransformersNetwork, placement: Placement) -> Any:
    check_known(network.model_type)
    import transformers

    check_fits(count_values(network.tensors), placement)
    # transformers would map the files itself, and go on serving from them as they change.
    state = {name: tensor.read() for name, tensor in network.tensors.items()}
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        model_class, config = class_and_config(network.folder)
        loaded = model_class.from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=getattr(torch, placement.precision),
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that the report names them
        )
    except Exception as error:
        raise LoadError(f"transformers cannot load the model: {' '.join(str(error).split())[:300]}") from None
    model, report = loaded
    report["unexpected_keys"] = [
        name for name in report["unexpected_keys"] if not is_old_buffer(name, state.get(name))
    ]
    for key, fault in FAULTS.items():
        if names := [name if isinstance(name, str) else name[0] for name in report[key]]:
            raise LoadError(
                f"The weights {fault} tensor {name_some(names)}. Check that the config belongs to them."
            )
    check_parameters(model)
    return model.to(placement.device).eval()


def is_old_buffer(name: str, tensor: torch.Tensor | None) -> bool:
    own_name = name.rpartition(".")[2]
    # GPT-2's heirs called their causal mask `bias`. It is [1, 1, positions, positions].
    is_mask = own_name == "bias" and tensor is not None and tensor.dim() == 4
    return is_mask or own_name in OLD_BUFFERS


def class_and_config(folder: Path) -> tuple[Any, Any]:
    """What `AutoModelForCausalLM` would choose. It cannot be given a state dict itself."""
    import transformers

    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    model_class: Any = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    is_text_part = model_class.config_class is config.sub_configs.get("text_config")
    return model_class, config.get_text_config() if is_text_part else config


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
