"""How a checkpoint's config, its tensors' shapes and --model-config reach a user's class."""

import dataclasses
import textwrap

import pytest
import torch

from engine import LoadError
from engine.loading.user.arguments import arguments_for
from engine.loading.user.module import find_class, user_code_errors
from tests.support.checkpoints import own_class, write_tokenizer
from tests.support.home_made import Config, NanoGpt
from tests.support.models import perturbed
from tests.support.state_dicts import assert_serves, notices_on_opening, opened

STATE = {
    "tok_emb.weight": torch.ones(403, 8),
    **{f"blocks.{n}.mix.weight": torch.ones(8, 8) for n in range(3)},
}
SOURCE = """
import dataclasses, typing, transformers
from torch import nn
{before}
class Net(nn.Module):
    {attribute}
    def __init__(self, {parameters}):
        nn.Module.__init__(self)
        self.seen = {seen}
"""
DATACLASS = (
    "@dataclasses.dataclass\nclass Shape:\n    vocab_size: int = 5\n    n_layer: int = 5\n    n_head: int = 5"
)
FROM_OBJECT = "c.vocab_size, c.n_layer, c.n_head"
PLAIN = "vocab_size, n_layer, n_head"
STYLES = {
    "keywords": {"parameters": f"{PLAIN}, dropout", "seen": PLAIN},
    "defaults": {"parameters": "vocab_size=5, n_layer=5, n_head=5", "seen": PLAIN},
    "by position": {"parameters": f"{PLAIN}, /", "seen": PLAIN},
    "any keyword": {
        "parameters": "vocab_size, n_layer, **rest",
        "seen": "vocab_size, n_layer, rest['n_head']",
    },
    "dict": {
        "parameters": "cfg",
        "seen": "cfg['vocab_size'], cfg['n_layer'], cfg['n_head'] + cfg['drop_rate']",
    },
    "dict as default": {
        "parameters": "cfg={'n_head': 5, 'one': 1}",
        "seen": "cfg['vocab_size'], cfg['n_layer'], cfg['n_head'] * cfg['one']",
    },
    "object": {"parameters": "c", "seen": FROM_OBJECT},
    "dataclass": {"before": DATACLASS, "parameters": "c", "seen": FROM_OBJECT},
    "optional, by name": {
        "before": DATACLASS,
        "parameters": "*, c: Shape | None = None",
        "seen": FROM_OBJECT,
    },
    "beside a size": {
        "before": DATACLASS,
        "parameters": "vocab_size, config",
        "seen": "vocab_size, config.n_layer, config.n_head",
    },
    "named tuple": {
        "before": "class Shape(typing.NamedTuple):\n    vocab_size: int; n_layer: int; n_head: int = 5",
        "parameters": "c: Shape",
        "seen": FROM_OBJECT,
    },
    "plain class": {
        "before": "class NetConfig:\n    vocab_size = n_layer = n_head = 5\n    one = 1",
        "parameters": "c",
        "seen": f"{FROM_OBJECT} * c.one",
    },
    "transformers' config": {
        "parameters": "c: transformers.GPT2Config",
        "seen": FROM_OBJECT,
    },
    "global": {"before": "n_head = 5", "parameters": "vocab_size, n_layer", "seen": PLAIN},
    "class attribute": {
        "attribute": "n_head = 5",
        "parameters": "vocab_size, n_layer",
        "seen": "vocab_size, n_layer, self.n_head",
    },
}


def build(folder, style, *given, saved=STATE):
    (folder / "net.py").write_text(textwrap.dedent(SOURCE).format(**{"before": "", "attribute": ""} | style))
    torch.save(saved, folder / "net.pt")
    model_class = f"{folder}/net.py:Net"
    config = opened(folder / "net.pt", *given, model_class=model_class).network().config
    kind = find_class(model_class)
    with user_code_errors("Building"):
        positional, named = arguments_for(kind, config)
        return kind(*positional, **named).seen


@pytest.mark.parametrize("style", STYLES)
def test_shapes_and_the_flag_reach_any_constructor(tmp_path, style):
    assert build(tmp_path, STYLES[style], "n_head=2", "block_size=16") == (403, 3, 2)
    with pytest.raises(LoadError, match="sets n_haed, which Net does not read"):
        build(tmp_path, STYLES[style], "n_head=2", "n_haed=2")


@pytest.mark.parametrize("style", ["keywords", "by position", "dict", "object"])
def test_a_missing_key_is_named(tmp_path, style):
    with pytest.raises(LoadError, match="--model-config n_head=VALUE"):
        build(tmp_path, STYLES[style])


@dataclasses.dataclass(frozen=True)
class Shape:
    vocab_size: int = 400
    n_layer: int = 1
    n_head: int = 7


@pytest.mark.parametrize("style", ["keywords", "object", "dataclass"])
@pytest.mark.parametrize("config", [Shape(), vars(Shape())], ids=["pickled", "dict"])
def test_the_flag_outranks_the_saved_config_which_outranks_the_shapes(tmp_path, style, config):
    assert build(tmp_path, STYLES[style], "n_head=2", saved={"model": STATE, "config": config}) == (400, 1, 2)


@pytest.mark.parametrize("config", [Shape(), vars(Shape())], ids=["pickled", "dict"])
def test_the_flag_reaches_a_config_that_was_saved_as_an_argument(tmp_path, config):
    saved = {"state_dict": STATE, "hyper_parameters": {"config": config}}
    assert build(tmp_path, STYLES["beside a size"], "n_head=2", saved=saved) == (403, 1, 2)


def test_a_step_and_a_loss_are_no_config(tmp_path):
    saved = {"model_state_dict": STATE, "epoch": 3, "loss": 0.5}
    assert build(tmp_path, STYLES["dict"], "n_head=2", saved=saved) == (403, 3, 2)


def test_json_beside_the_weights_reaches_the_class(tmp_path):
    (tmp_path / "net.json").write_text('{"n_head": 4, "learning_rate": 0.1}')
    assert build(tmp_path, STYLES["dataclass"]) == (403, 3, 4)


def test_a_bare_state_dict_is_served_and_a_default_head_count_is_pointed_out(tmp_path):
    model = perturbed(NanoGpt(Config(n_embd=48, n_layer=1, n_head=4, block_size=50, bias=False)))
    write_tokenizer(tmp_path, "json")
    torch.save(model.state_dict(), tmp_path / "bare.pt")
    assert assert_serves(tmp_path, model, "n_head=4", model_class=own_class("NanoGpt")).model.context == 50
    assert "head count" in notices_on_opening(tmp_path, model_class=own_class("NanoGpt"))[0]
    assert not notices_on_opening(tmp_path, "n_head=4", model_class=own_class("NanoGpt"))
