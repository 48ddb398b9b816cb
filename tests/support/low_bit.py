"""Blocks in GGUF's low-bit formats. The gguf package reads the K formats, but cannot write them."""

import gguf
import numpy

TYPES = gguf.GGMLQuantizationType
K_FORMATS = (TYPES.Q4_K, TYPES.Q5_K, TYPES.Q6_K)
# Where a block's float16 scales lie, and sizes for them that make weights of about 0.05, centred on zero.
SCALES = {
    TYPES.Q4_0: {0: 1e-2},
    TYPES.Q5_0: {0: 5e-3},
    TYPES.Q4_K: {0: 2e-4, 2: 1.5e-3},
    TYPES.Q5_K: {0: 1e-4, 2: 1.5e-3},
    TYPES.Q6_K: {208: 4e-5},
}


def random_blocks(kind, outputs, inputs, fill=None):
    """All other bytes are random, or else `fill`."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    dice = numpy.random.default_rng(outputs + inputs)
    blocks = dice.integers(256, size=(outputs * inputs // weights, size), dtype=numpy.uint8)
    if fill is not None:
        blocks[:] = fill
    for offset, scale in SCALES[kind].items():
        blocks.view(numpy.float16)[:, offset // 2] = scale * dice.uniform(0.8, 1.2, len(blocks))
    return blocks.reshape(outputs, -1)
