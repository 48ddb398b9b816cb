"""Any other architecture of the hub, through the optional transformers extra."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import torch

from engine.backends.fallback.transformers import TransformersRunner
from engine.errors import LoadError
from engine.loading.checkpoint import Network
from engine.loading.files import open_weights
from engine.loading.placement import check_fits, place
from engine.models.weights import some
from engine.options import EngineOptions

# For a model that has no limit of its own, as recurrent ones do not.
DEFAULT_WINDOW = 4096


def load_with_transformers(model_type: str, files: list[Path], options: EngineOptions) -> Network:
    if not find_spec("transformers"):
        raise LoadError(
            f"The architecture {model_type!r} is not built in. Install the transformers extra, "
            "or name the model's class with --model-class."
        )
    import transformers
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise LoadError(
            f"The architecture {model_type!r} is unknown as a language model, to transformers too. "
            "Name the model's class with --model-class."
        )
    placement = place(options, has_kernels=False)
    check_fits(sum(read().numel() for read in open_weights(files).values()), placement)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    try:
        loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
            files[0].parent,
            dtype=getattr(torch, placement.precision),
            trust_remote_code=False,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are named below
        )
    except Exception as error:
        raise LoadError(f"transformers cannot load the model: {' '.join(str(error).split())[:300]}") from None
    model, report = loaded
    for key, fault in {
        "missing_keys": "lack the",
        "unexpected_keys": "hold an unexpected",
        "mismatched_keys": "have another shape for the",
    }.items():
        if names := [name if isinstance(name, str) else name[0] for name in report[key]]:
            raise LoadError(
                f"The weights {fault} tensor {some(names)}. Check that the config belongs to them."
            )

    config = model.config.get_text_config()
    return Network(
        runner=TransformersRunner(model.to(placement.device).eval(), options.max_batch),
        parameters=model.num_parameters(),
        vocab_size=config.vocab_size,
        window=max(getattr(config, "max_position_embeddings", 0) or 0, 0)
        or options.context
        or DEFAULT_WINDOW,
        precision=placement.precision,
        runs_on=f"transformers, {placement.device.type}",
        notices=(
            f"This is the slower path: {model_type} runs through transformers, one sequence at a time.",
        ),
    )
