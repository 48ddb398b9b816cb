import dataclasses
import queue
import sys
import textwrap

import pytest
import torch

from engine import Failed, LoadError, Output, Request, Sampling
from tests.support.checkpoints import own_class, save_checkpoint, write_tokenizer
from tests.support.home_made import Config, LastOnly, NanoGpt
from tests.support.models import Reply, all_logits, engine_for, random_tokens
from tests.support.puppets import record_steps

pytestmark = pytest.mark.slow
TABLE = torch.randn(403, 403, generator=torch.Generator().manual_seed(0))
MODEL = """
from torch import nn
import app
from config import Shape

class Bigram(nn.Module):
    def __init__(self, {parameters}):
        super().__init__()
        self.table = nn.Embedding({size}, {size})

    def forward(self, ids):
        from engine import sharpen
        logits = sharpen(self.table(ids)) + app.SHIFT
        return {result}
"""
NEIGHBOURS = {
    "app.py": "SHIFT = 1",
    "engine.py": "from config import FACTOR\ndef sharpen(x): return x * FACTOR",
    "config.py": """
        from __future__ import annotations
        from dataclasses import dataclass
        FACTOR = 2
        @dataclass(frozen=True)
        class Shape:
            size: int = 1
            block_size: int = 1
            @property
            def rows(self): return self.size
    """,
}
FIELDS = {"size": 403, "block_size": 32, "learning_rate": 0.1}


@dataclasses.dataclass(frozen=True, slots=True)
class Shape:
    size: int
    block_size: int


def project(folder, parameters="config", size="config.rows", result="logits", config=FIELDS):
    write_tokenizer(folder, "json")
    files = NEIGHBOURS | {"model.py": MODEL.format(parameters=parameters, size=size, result=result)}
    for name, text in files.items():
        (folder / name).write_text(textwrap.dedent(text))
    torch.save({"model": {"table.weight": TABLE}, "config": config}, folder / "ckpt.pt")
    return {"model": folder / "ckpt.pt", "model_class": f"{folder}/model.py:Bigram"}


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"config": Shape(403, 32)},
        {"parameters": "shape: Shape = None", "size": "shape.rows"},
        {"parameters": "size, dropout=0.0", "size": "size"},
        {"parameters": "dropout=0.0, **rest", "size": "rest['size']"},
        {"size": "config['width']", "config": {"width": 403, "n_ctx": 32}},
        {"result": "logits, None"},
        {"result": "logits[:, -1:], None"},
        {"result": "logits[:, -1]"},
        {"result": "{'loss': None, 'logits': logits}"},
    ],
    ids=str,
)
def test_a_class_is_built_and_called_as_it_expects_beside_files_named_like_ours(tmp_path, changes):
    ours = sys.modules["app"], sys.modules["engine"]
    engine, tokens = engine_for(**project(tmp_path, **changes)), random_tokens(20)
    assert torch.equal(all_logits(engine, tokens, chunk=7), TABLE[tokens] * 2 + 1)
    assert engine.model.context == 32
    assert "Bigram is traced" in engine.model.notices[0]
    assert (sys.modules["app"], sys.modules["engine"]) == ours


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"size": "config.depth"}, r"Building Bigram .* failed at .*model.py, line 9: AttributeError.*depth"),
        ({"size": "7"}, "another shape for the tensor table.weight"),
        ({"result": "1 / 0"}, "Calling Bigram .* line 14: ZeroDivisionError"),
        ({"result": "logits.argmax(-1)"}, "must return logits"),
        ({"result": ")"}, "Importing .* SyntaxError"),
        ({"parameters": "size", "size": "size", "config": {"size": 403}}, "Set --context"),
    ],
)
def test_a_fault_is_named_with_its_place(tmp_path, changes, cause):
    with pytest.raises(LoadError, match=cause):
        engine_for(**project(tmp_path, **changes))


@pytest.mark.parametrize(
    ("model_class", "cause"),
    [
        ("NanoGpt", "as in model.py:GPT"),
        ("absent.py:GPT", "no file absent.py"),
        (own_class("GPT"), "It has: NanoGpt, SmolGpt"),
        (own_class("Speaker"), "lack the tensor code_embedding.weight and 2 more"),
    ],
)
def test_a_wrong_class_is_named(tmp_path, model_class, cause):
    with pytest.raises(LoadError, match=cause):
        engine_for(save_checkpoint(tmp_path, NanoGpt(Config())), model_class=model_class)


@pytest.mark.parametrize("result", ["logits", "logits[:, -1]"])
def test_a_step_is_one_pass_of_the_class_and_requests_take_turns(tmp_path, result):
    untraceable = f"{result} if ids.min() >= 0 else None"
    engine, events = engine_for(**project(tmp_path, result=untraceable)), queue.Queue()
    steps, passes, tokens = record_steps(engine), [], random_tokens(30)
    scoring = Request(prompts=[tokens], sampling=Sampling(max_tokens=0), top_logprobs=0, scores_prompt=True)
    engine.submit(scoring, events.put)
    others = [Reply(engine, [5], max_tokens=3, ignore_eos=True) for _ in range(2)]

    def count_pass(module, _):
        passes.extend([module] if type(module).__name__ == "Bigram" else [])

    with torch.nn.modules.module.register_module_forward_pre_hook(count_pass), engine:
        scored = next(event for event in iter(events.get, None) if isinstance(event, Output))
        others_ended = max(reply.outputs()[-1].time for reply in others)
    assert len(passes) == len(steps)
    assert others_ended < scored.time or result == "logits"
    expected = (TABLE[tokens[:-1]] * 2 + 1).log_softmax(1)[range(29), tokens[1:]]
    assert [logprob.value for logprob in scored.prompt_logprobs] == pytest.approx(expected.tolist())


def test_a_class_that_exits_fails_only_its_request(tmp_path):
    with engine_for(**project(tmp_path, result="__import__('sys').exit() if 7 in ids else logits")) as engine:
        assert isinstance(Reply(engine, [7]).wait().events[-1], Failed)
        assert len(Reply(engine, [5], max_tokens=1).tokens()) == 1


def test_batched_replies_are_the_classs_own_greedy_ones_up_to_its_window(tmp_path):
    model = LastOnly(Config()).eval()
    engine = engine_for(
        save_checkpoint(tmp_path, model), model_class=own_class("LastOnly"), precision="float32"
    )
    prompts = [random_tokens(length) for length in (3, 40, 40)]
    replies = [Reply(engine, prompt, temperature=0, ignore_eos=True) for prompt in prompts]
    with engine:
        for tokens, reply in zip(prompts, replies, strict=True):
            whole = list(tokens)
            while len(whole) < 64:
                whole.append(model(torch.tensor([whole]))[0].argmax().item())
            assert tokens + reply.tokens() == whole
