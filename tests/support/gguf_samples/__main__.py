"""Writes the samples again: `python -m tests.support.gguf_samples LLAMA_CPP_CHECKOUT [SAMPLE...]`."""

import json
import runpy
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file

checkout, *wanted = sys.argv[1:]
# The converter needs the gguf package that lies beside it, and not the one that is already imported.
sys.path[:0] = [checkout, f"{checkout}/gguf-py"]
for module in [name for name in sys.modules if name.partition(".")[0] == "gguf"]:
    del sys.modules[module]

import conversion  # noqa: E402

from tests.support.gguf_samples import SAMPLES, VOCABULARY, sample_model, sample_path  # noqa: E402


def save(model, folder):
    model.save_pretrained(folder)
    # Gemma's converter cuts the embedding to the tokenizer's size.
    tokenizer = {"model": {"vocab": list(range(VOCABULARY))}, "added_tokens": []}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    if model.config.model_type == "granitemoehybrid":
        # The converter knows only the spelling that the released models have.
        config = folder / "config.json"
        config.write_text(config.read_text().replace("full_attention", "attention"))


def add_mtp_layer(folder):
    """transformers does not build the layer that predicts further tokens, so the last layer stands in."""
    tensors = load_file(folder / "model.safetensors")
    last = {name: tensor for name, tensor in tensors.items() if ".layers.1." in name}
    tensors |= {
        f"mtp.layers.0.{name.partition('.layers.1.')[2]}": each.clone() for name, each in last.items()
    }
    tensors["mtp.fc.weight"] = torch.ones(16, 32)
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        tensors[f"mtp.{norm}.weight"] = torch.ones(16)
    save_file(tensors, folder / "model.safetensors")


for sample in wanted or SAMPLES:
    with tempfile.TemporaryDirectory() as folder:
        model = sample_model(sample)
        save(model, Path(folder))
        # The converter refuses a tokenizer that it does not recognise, so that step is left out.
        converter = conversion.get_model_class(type(model).__name__)
        getattr(converter, "Ministral3Model", converter).set_vocab = lambda _: None
        sys.argv = ["convert", folder, "--outtype", "f32", "--model-name", sample]
        sys.argv += ["--outfile", str(sample_path(sample))]
        if "fused" in sample:
            sys.argv += ["--fuse-qkv", "--fuse-gate-up-exps"]
        if sample.endswith("mtp"):
            add_mtp_layer(Path(folder))
        elif sample.startswith("qwen35"):
            sys.argv.append("--no-mtp")
        runpy.run_path(f"{checkout}/convert_hf_to_gguf.py", run_name="__main__")
