"""The Triton back end, on a card if there is one, and otherwise under Triton's interpreter."""

from importlib import import_module

import pytest
import torch

from engine.loading.files.folder import read_json, weight_files
from engine.loading.files.tensors import open_weights
from engine.models.families.hub import describe
from engine.models.weights import Weights

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
# Options for `engine_for`.
TRITON = {"device": DEVICE.type, "gpu_kernels": "triton", "precision": "float32", "cache_mb": 8}


def triton_module(name):
    pytest.importorskip("triton")
    return import_module(f"engine.backends.cuda.{name}")


def weights_in(folder):
    return Weights(*describe(read_json(folder / "config.json")), open_weights(weight_files(folder)))
