"""Where `make` and the Containerfile take torch from. No test here reaches an index."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
CPU_INDEX = "--index-url https://download.pytorch.org/whl/cpu\n"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux's torch brings CUDA")
@pytest.mark.parametrize(
    ("variables", "pip_config", "gpus", "expected"),
    [
        ({}, None, "", CPU_INDEX),
        ({"PIP_TIMEOUT": "5"}, None, "No devices were found", CPU_INDEX),
        ({}, None, "GPU 0: NVIDIA H100", ""),
        ({"PIP_INDEX_URL": "http://127.0.0.1/simple"}, None, "", ""),
        ({"PIP_FIND_LINKS": "/wheels"}, None, "", ""),
        ({}, "[install]\nextra-index-url = http://127.0.0.1/simple", "", ""),
    ],
)
def test_the_cpu_index_is_used_only_with_no_gpu_and_no_index_of_the_users(
    tmp_path, variables, pip_config, gpus, expected
):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{gpus}'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    (tmp_path / "pip.conf").write_text(pip_config or "")
    # The null device makes pip skip every configuration file, this machine's too.
    environment = {"PIP_CONFIG_FILE": str(tmp_path / "pip.conf") if pip_config else os.devnull, **variables}
    environment["PATH"] = f"{tmp_path}:{os.defpath}"
    line = ["sh", ROOT / "config/torch-source.sh", Path(sys.executable).with_name("pip")]
    assert subprocess.check_output(line, env=environment, text=True) == expected
