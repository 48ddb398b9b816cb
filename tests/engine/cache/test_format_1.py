"""A block file's name stands for the weights, so a cache outlives an upgrade only if the names stay."""

import pytest
import torch

from tests.support.models import Reply, engine_for, random_model, save_model

FIRST_BLOCK = "ad8d10a619d4e14d58b159580d980ad261dfea00fc59497d04acb09bea6019bb"
# With a rope_theta of 1, no rounding of this machine's enters the name.
WRITTEN_BY_FORMAT_1 = [
    ("llama", {"rope_theta": 1.0, "attention_bias": True}, "901a97d5319614f0c44e551c8d40bea5"),
    ("qwen3", {"rope_theta": 1.0}, "1b654c0bc780c21c76b9fcc22ec0c1af"),
    ("gemma3_text", {"rope_theta": 1.0, "rope_local_base_freq": 1.0}, "3b68c08cf2d433e171f4ad43951a87d6"),
    ("gpt2", {}, "a7e0db64d44b5d00bb8f762df96fdba4"),
]


def with_fixed_weights(model):
    with torch.no_grad():
        for name, weight in model.named_parameters():
            steps = (torch.arange(weight.numel()) + sum(name.encode())) % 61 - 30
            weight.copy_(steps.view_as(weight) / 256)
    return model


@pytest.mark.parametrize(("family", "changes", "prefix"), WRITTEN_BY_FORMAT_1)
def test_a_block_has_the_name_that_format_1_gave_it(tmp_path, family, changes, prefix):
    folder = save_model(tmp_path / "model", with_fixed_weights(random_model(family, **changes)))
    # The second start takes its weights from the cache of packed ones.
    for _ in range(2):
        with engine_for(
            folder, cache_dir=str(tmp_path / "cache"), instruction_set="portable", precision="int8"
        ) as engine:
            Reply(engine, list(range(20)), max_tokens=1).wait()
    assert [path.name for path in (tmp_path / "cache").iterdir()] == [f"{prefix}-{FIRST_BLOCK}.kv"]
