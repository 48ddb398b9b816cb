import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from engine.backends.runner import Span
from engine.backends.torch.runner import TorchRunner
from engine.loading.files import open_weights, read_json, weight_files
from engine.models.families.hub import describe
from engine.models.weights import Weights


class CountOperations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})


@pytest.fixture
def runner(tiny):
    """The meta device holds no values, so reading one back or mixing in a CPU tensor raises."""
    weights = Weights(*describe(read_json(tiny / "config.json")), open_weights(weight_files(tiny)))
    runner = TorchRunner(weights, torch.device("meta"), torch.bfloat16, max_batch=32)
    runner.reserve(256)
    return runner


def decoding(sequences):
    return [Span([5], 20 + i, [4 * i + block for block in range(4)], 1) for i in range(sequences)]


def test_a_step_stays_on_its_device_and_never_reads_back(runner):
    logits = runner.forward([*decoding(3), Span([5] * 40, 0, [200, 201, 202], 1)])
    assert (logits.device.type, logits.shape, logits.dtype) == ("meta", (4, 403), torch.float32)


def test_a_step_takes_as_many_operations_for_many_sequences_as_for_two(runner):
    def operations(sequences):
        with CountOperations() as counted:
            runner.forward(decoding(sequences))
        return counted.count

    operations(32)
    assert operations(32) == operations(2)
