"""Compiles every kernel that a model launches, for a card that need not be here.

    python compile_kernels.py CAPABILITY DTYPE FOLDER...

The models run on torch's meta device, which holds no values, so reading one back raises. It prints a line of
JSON for each kernel.
"""

import json
import re
import subprocess
import sys
from pathlib import Path
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from engine.backends.cuda.runner import CudaRunner
from engine.batch import Batch
from engine.models.network import BuiltInFamily
from tests.support.cuda import weights_in
from tests.support.models import span_of


def compile_instead_of_launching(capability):
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda _: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    compiled, run = {}, triton.JITFunction.run

    def only_compile(function, *arguments, warmup, **options):
        kernel = run(function, *arguments, warmup=True, **options)
        compiled[kernel.hash] = kernel

    triton.JITFunction.run = only_compile
    return compiled


def stack_bytes(kernel):
    """What a thread spills from its registers."""
    with NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(kernel.asm["cubin"])
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True
        )
    return int(re.search(r"STACK:(\d+)", usage)[1])


def serve_some_steps(runner):
    blocks = list(range(64))
    for chunks in ([1], [1] * 5, [1] * 33, [3], [17, 1], [160, 31, 1, 1], [1] * 40 + [9]):
        runner.forward(
            Batch([span_of([5] * rows, 0, blocks, 1, slot=slot) for slot, rows in enumerate(chunks)])
        )


def main(capability, dtype, *folders):
    compiled = compile_instead_of_launching(int(capability))
    for folder in map(Path, folders):
        weights = weights_in(folder)
        shape = weights.architecture
        sizes = {"max_batch": 40, "vocab_size": shape.vocab_size, "window": shape.window}
        runner = CudaRunner(BuiltInFamily(weights), torch.device("meta"), getattr(torch, dtype), **sizes)
        runner.allocate_cache(dict.fromkeys(runner.cache_costs.block_bytes, 64))
        at_start = len(compiled)
        serve_some_steps(runner)
        for index, kernel in enumerate(compiled.values()):
            facts = {"model": folder.name, "kernel": kernel.name, "is_late": index >= at_start}
            facts |= {"shared_bytes": kernel.metadata.shared, "stack_bytes": stack_bytes(kernel)}
            print(json.dumps(facts | {"uses_tensor_cores": "mma" in kernel.asm["ptx"]}))
        compiled.clear()


if __name__ == "__main__":
    main(*sys.argv[1:])
