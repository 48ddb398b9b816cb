"""Each native operation against the torch back end's, on every instruction set that this CPU has."""

import pytest
import torch

from engine.backends.cpu import _native
from engine.backends.cpu.operations import NativeOps
from engine.backends.torch.attention import StepLayout
from engine.backends.torch.cache import PagedCache
from engine.backends.torch.operations import TorchOps
from engine.models.architecture import KVShape, Rotary
from engine.sequence import BLOCK_TOKENS
from tests.support.models import span_of

BLOCKS = 128


@pytest.fixture(params=_native.instruction_sets())
def compare(request):
    """Runs `network(ops, *inputs)` on both back ends, a step at a time."""

    @torch.inference_mode()
    def run(network, widths, steps, kv_heads=1, head_width=2, tolerance=1e-5):
        program = _native.Program(request.param, 3, 400)
        program.reserve_cache(1, kv_heads, head_width, BLOCKS)
        native = NativeOps(program)
        buffers = [native.rows(width) for width in widths]
        torch.manual_seed(0)
        result = torch.from_numpy(program.view(network(native, *buffers).buffer))

        cache = PagedCache(KVShape(1, kv_heads, head_width), torch.device("cpu"), torch.float32)
        cache.max_blocks = BLOCKS
        cache.prepare(range(BLOCKS))
        reference = TorchOps(cache)
        for seed, spans in enumerate(steps, 1):
            rows = sum(len(span.tokens) for span in spans)
            torch.manual_seed(seed)
            # Already float16's values, so that storing them as keys loses nothing.
            inputs = [torch.randn(rows, width).half().float() for width in widths]
            for buffer, values in zip(buffers, inputs, strict=True):
                torch.from_numpy(program.view(buffer.buffer))[:rows] = values
            program.run(spans)
            reference.step = StepLayout(spans, cache.device, cache.dtype)
            torch.manual_seed(0)
            expected = network(reference, *inputs)
            assert (result[: len(expected)] - expected).abs().max() <= tolerance * expected.abs().max()

    return run


def span(rows, start=0, sampled=0, first_block=0):
    blocks = range(first_block, BLOCKS, 2)  # not neighbours
    return span_of([(7 * row) % 50 for row in range(rows)], start, list(blocks)[::-1], sampled)


def exact_weights(outputs, inputs):
    """Weights that int8 holds exactly, with another scale in each row and group."""
    weights = torch.randint(-127, 128, (outputs, inputs)).float()
    weights[:, ::64] = 127
    scales = 2.0 ** torch.randint(-11, -8, (outputs, -(-inputs // 64)))
    return weights * scales.repeat_interleave(64, dim=1)[:, :inputs]


def test_both_sides_agree_on_the_size_of_a_block():
    assert _native.BLOCK == BLOCK_TOKENS


@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (7, 63), (33, 65), (64, 128), (50, 1365)])
def test_product_at_every_tile_size(compare, outputs, inputs):
    def network(ops, x, residual):
        return ops.matrix(exact_weights(outputs, inputs), torch.randn(outputs))(x, residual)

    compare(network, [inputs, outputs], [[span(rows)] for rows in (*range(1, 15), 25, 333)], tolerance=1e-4)


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ["silu", "gelu", "gelu_tanh", "relu"])
def test_activations(compare, activation, gated):
    def network(ops, x):
        return ops.matrix(exact_weights(74, 90), torch.randn(74), activation, gated)(x)

    compare(network, [90], [[span(19)]], tolerance=5e-5)


def test_rounding_of_ordinary_weights_is_small(compare):
    compare(lambda ops, x: ops.matrix(torch.randn(40, 200))(x), [200], [[span(9)]], tolerance=1e-2)


@pytest.mark.parametrize("index", ["token", "position"])
def test_embedding(compare, index):
    compare(
        lambda ops: ops.table(torch.randn(50, 77) + 3).embed(index, 1.5),
        [],
        [[span(20, start=9)]],
        tolerance=3e-3,
    )


def test_a_table_keeps_nearly_constant_columns_that_meet_large_activations(compare):
    def network(ops, x):
        weight, gains = torch.randn(50, 77), torch.ones(77)
        weight[:, 5], weight[:, 6], weight[:, 7] = weight[:, 5] / 1000 + 0.01, 0, 0.3
        gains[5] = 1000
        return ops.table(weight)(ops.norm(gains, None, 1e-5, False)(x))

    compare(network, [77], [[span(9)]], tolerance=1e-2)


@pytest.mark.parametrize("center", [False, True])
@pytest.mark.parametrize(("width", "stretch"), [(3, 3), (77, 77), (128, 128), (66, 22)])
def test_norm(compare, width, stretch, center):
    def network(ops, x):
        return ops.norm(torch.randn(stretch), torch.randn(stretch) if center else None, 1e-3, center)(x)

    compare(network, [width], [[span(9)]])


@pytest.mark.parametrize("pairs", [3, 11])
def test_rotation_of_some_columns(compare, pairs):
    def network(ops, x):
        angles = ops.angles(Rotary(tuple(torch.rand(pairs).tolist()), scale=1.2))
        return ops.rotate(ops.split(x, [5, 66, 4])[1], 22, angles)

    compare(network, [75], [[span(9, start=900)]])


def test_adding_and_keeping_the_sampled_rows(compare):
    spans = [span(5, sampled=1), span(4), span(3, sampled=3)]
    compare(lambda ops, a, b: ops.keep_sampled(ops.add(a, b)), [37, 37], [spans])


@pytest.mark.parametrize("window", [None, 1, 37, 300])
@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(1, 1, 2), (6, 2, 22), (4, 4, 64), (14, 1, 80)])
def test_attention_over_chunks_and_segments(compare, heads, kv_heads, width, window):
    steps = [
        [span(250), span(3, first_block=1)],
        [span(13, start=250), span(1, start=3, first_block=1)],
        [span(290, start=263)],
        [span(1, start=553), span(1, start=4, first_block=1)],
        [span(4, start=554)],
    ]
    widths = [heads * width, kv_heads * width, kv_heads * width]
    compare(lambda ops, *qkv: ops.attention(*qkv, 0, window, 0.3), widths, steps, kv_heads, width)


@pytest.mark.parametrize(
    "bad",
    [span_of([64], 0, [0], 1), span_of([-1], 0, [0], 1), span_of([1], 16, [0], 1), span_of([1], 0, [4], 1)],
)
def test_indices_out_of_range_never_reach_a_kernel(bad):
    program = _native.Program("portable", 1, 4)
    program.reserve_cache(1, 1, 2, 4)
    NativeOps(program).table(torch.ones(64, 8)).embed("token")
    with pytest.raises(ValueError, match=r"out of range|too few"):
        program.run([bad])
