import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from engine.backends.torch.runner import TorchRunner
from engine.batch import Batch
from engine.models.network import BuiltInFamily
from tests.support.cuda import weights_in
from tests.support.models import span_of


class CountOperations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})


@pytest.fixture
def runner(tiny):
    """The meta device holds no values, so reading one back or mixing in a CPU tensor raises."""
    runner = TorchRunner(BuiltInFamily(weights_in(tiny)), torch.device("meta"), torch.bfloat16, max_batch=32)
    runner.allocate_cache({"full": 256})
    return runner


def decoding(sequences, context=20):
    return [span_of([5], context + i, list(range(i, 256)), 1) for i in range(sequences)]


def test_a_step_stays_on_its_device_and_never_reads_back(runner):
    logits = runner.forward(Batch([*decoding(3), span_of([5] * 40, 0, [200, 201, 202], 1)]))
    assert (logits.device.type, logits.shape, logits.dtype) == ("meta", (4, 403), torch.float32)


@pytest.mark.parametrize("contexts", [[20], [20, 700], [20, 700, 3000]], ids=str)
def test_a_steps_operations_grow_with_its_length_buckets_and_not_with_its_sequences(runner, contexts):
    def operations(sequences, contexts):
        with CountOperations() as counted:
            runner.forward(Batch([span for context in contexts for span in decoding(sequences, context)]))
        return counted.count

    operations(10, contexts)  # the first step also grows the cache
    assert operations(10, contexts) == operations(2, contexts)
    assert (operations(2, contexts) > operations(2, [20])) == (len(contexts) > 1)
