"""Which checkpoint a run's folder stands for."""

import os
import shutil

import peft
import pytest
import torch
import transformers

from engine import LoadError
from engine.loading.formats.newest import newest_checkpoint
from tests.support.home_made import Config, NanoGpt
from tests.support.models import random_model, random_tokens, save_model
from tests.support.state_dicts import assert_serves, notices_on_opening, opened


def train(folder, model):
    """A real Trainer, which is given no tokenizer, and so saves none."""
    arguments = transformers.TrainingArguments(
        folder, max_steps=10, save_steps=1, save_total_limit=3, per_device_train_batch_size=1,
        learning_rate=0.01, use_cpu=True, report_to=[], disable_tqdm=True,
    )  # fmt: skip
    examples = [{"input_ids": random_tokens(8), "labels": random_tokens(8)}]
    transformers.Trainer(model, arguments, train_dataset=examples).train()
    return model.eval()


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("run")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(tiny / name, folder)
    return folder, train(folder, random_model())


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained[0], tmp_path / "run")


def cut_off(path):
    path.write_bytes(path.read_bytes()[:-30])


def test_a_trainers_last_step_is_served_with_the_tokenizer_above_it(trained):
    run, model = trained
    assert "<|im_start|>" in assert_serves(run, model).model.chat_template
    checkpoint = opened(run)
    assert (checkpoint.step, checkpoint.files) == (10, (run / "checkpoint-10/model.safetensors",))
    assert "checkpoint-10" in notices_on_opening(run)[0]
    assert opened(run / "checkpoint-8").step == 8


@pytest.mark.parametrize("spoil", [cut_off, os.remove])
@pytest.mark.parametrize("name", ["trainer_state.json", "model.safetensors"])
def test_a_step_that_is_still_being_saved_is_passed_over(run, name, spoil):
    spoil(run / "checkpoint-10" / name)
    (run / "checkpoint-11").mkdir()
    assert newest_checkpoint(run) == run / "checkpoint-9"


def test_the_finished_model_comes_first_unless_training_went_on(run):
    save_model(run, random_model())
    assert newest_checkpoint(run) == run
    assert (opened(run).step, opened(run).files) == (None, (run / "model.safetensors",))
    shutil.copy(run / "checkpoint-8/trainer_state.json", run)
    assert newest_checkpoint(run) == run / "checkpoint-10"


def test_a_trainers_steps_may_be_adapters(tmp_path):
    train(tmp_path, peft.get_peft_model(random_model(), peft.LoraConfig(task_type="CAUSAL_LM")))
    assert newest_checkpoint(tmp_path) == tmp_path / "checkpoint-10"
    assert newest_checkpoint(tmp_path / "checkpoint-8") == tmp_path / "checkpoint-8"
    cut_off(tmp_path / "checkpoint-10/adapter_model.safetensors")
    assert newest_checkpoint(tmp_path) == tmp_path / "checkpoint-9"


@pytest.mark.parametrize("lost", [["model.safetensors"], ["model.safetensors", "config.json"]])
def test_the_trainers_other_files_are_never_offered(run, lost):
    step = run / "checkpoint-10"
    assert {"optimizer.pt", "scheduler.pt", "rng_state.pth"} <= {path.name for path in step.iterdir()}
    for name in lost:
        (step / name).unlink()
    with pytest.raises(LoadError, match=lost[-1]) as error:
        opened(step).network()
    assert not any(word in str(error.value) for word in (".pt", ".bin"))


def write(folder, files):
    """Each file's name, and what it records beside the weights. The first is written last."""
    state = NanoGpt(Config()).state_dict()
    for age, (name, entries) in enumerate(files.items()):
        torch.save({"model": state, **entries}, folder / name)
        os.utime(folder / name, (1000 - age, 1000 - age))
    torch.save({"state": {0: {"exp_avg": torch.ones(2, 2)}}, "param_groups": []}, folder / "adam_9999.pt")
    torch.save({"cpu": torch.get_rng_state()}, folder / "seeds.pt")
    torch.save(state, folder / "optim_9999.pt")


@pytest.mark.parametrize(
    ("files", "newest", "step"),
    [
        ({"ckpt_900.pt": {}, "ckpt_1000.pt": {}}, "ckpt_1000.pt", 1000),
        ({"epoch=1-step=90.ckpt": {}, "epoch=2-step=30.ckpt": {}}, "epoch=2-step=30.ckpt", 30),
        ({"gpt_epoch_9.pt": {}, "gpt_epoch_10.pt": {}}, "gpt_epoch_10.pt", None),
        ({"iter5_loss2.9.pt": {}, "iter60_loss2.15.pt": {}}, "iter60_loss2.15.pt", 60),
        ({"best.pt": {"iter_num": 5}, "ckpt.pt": {"iter_num": 8}}, "ckpt.pt", 8),
        ({"best_model.pt": {}, "model_5.pt": {}, "model_7.pt": {}}, "model_7.pt", 7),
        ({"model_pg_5.pth": {}, "model_pg_7_interrupted.pth": {}}, "model_pg_7_interrupted.pth", 7),
        ({"model_pg_5.pth": {}, "model_pg_final.pth": {}}, "model_pg_final.pth", None),
        ({"optimal.pt": {"step": 3}}, "optimal.pt", 3),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_of_several_files_the_last_step_is_taken(tmp_path, files, newest, step):
    write(tmp_path, files)
    assert (opened(tmp_path).files, opened(tmp_path).step) == ((tmp_path / newest,), step)


@pytest.mark.parametrize(
    "files",
    [
        {"a.pt": {}, "b.pt": {}},
        {"stories15M.pt": {}, "stories42M.pt": {}},
        {"tuned_20.pt": {"step": 20}, "base_900.pt": {"step": 900}},
        {"d12_step5.pt": {}, "d20_step9.pt": {}},
        {"gpt_21.pt": {}, "gpt_42.pt": {}},  # 42 is the model's width
    ],
    ids=str,
)
def test_where_no_step_decides_a_model_is_suggested(tmp_path, files):
    write(tmp_path, files)
    with pytest.raises(LoadError, match=f"several checkpoints.*{next(iter(files))}"):
        opened(tmp_path)


def test_a_file_that_is_still_being_written_is_passed_over(tmp_path):
    write(tmp_path, {f"ckpt_{step}.pt": {} for step in (1, 2, 3)})
    whole = (tmp_path / "ckpt_3.pt").read_bytes()
    cut_off(tmp_path / "ckpt_3.pt")
    assert opened(tmp_path).step == 2
    (tmp_path / "ckpt_3.pt").write_bytes(whole)
    assert opened(tmp_path).step == 3
