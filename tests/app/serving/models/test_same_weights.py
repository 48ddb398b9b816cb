"""One name means one set of weights, however often the model is unloaded."""

import json
import os
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from app.serving.models import manager, slot
from tests.support import nanochat
from tests.support.adapters import save_adapter
from tests.support.checkpoints import save_checkpoint
from tests.support.home_made import Config, NanoGpt
from tests.support.hub import running_hub
from tests.support.models import engine_for, perturbed, random_model, save_model
from tests.support.serving import command, eventually, serving, serving_models

pytestmark = pytest.mark.slow
ROOM_FOR_ONE = {"cache_mb": 2, "memory_mb": 3}


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(manager, "POLL_SECONDS", 0.02)
    monkeypatch.setattr(slot, "RETRY_LOAD_SECONDS", 0)


@pytest.fixture(scope="module")
def saves(tmp_path_factory):
    """Three saves of one sharded model."""
    folders = []
    for seed in range(3):
        model = random_model()
        torch.manual_seed(seed)
        folders.append(save_model(tmp_path_factory.mktemp("save"), perturbed(model), max_shard_size="400KB"))
    return folders


@pytest.fixture(scope="module")
def replies(saves):
    found = []
    for folder in saves:
        with serving(engine_for(folder)) as client:
            found.append(client.text())
    assert len(set(found)) == len(saves)
    return found


@pytest.fixture
def model(saves, tmp_path):
    return shutil.copytree(saves[0], tmp_path / "model")


def save_shards(source, model, which=slice(None)):
    for shard in sorted(source.glob("*.safetensors"))[which]:
        shutil.copyfile(shard, model / shard.name)


def wait_until_unloaded(client):
    eventually(lambda: not client.metric("model_loaded"))


def wait_for_polls(monkeypatch):
    polls, follow = [], manager.ModelManager._follow_checkpoints
    with monkeypatch.context() as patch:
        patch.setattr(manager.ModelManager, "_follow_checkpoints", lambda self: polls.append(follow(self)))
        eventually(lambda: len(polls) >= 3)


def refusal(response):
    error = response.json()["error"]
    return response.status_code, error["code"], error["message"]


@pytest.mark.parametrize("unseen_saves", [0, 1])
def test_a_request_between_two_shards_waits_for_the_rest(model, saves, replies, monkeypatch, unseen_saves):
    with serving_models(model, watch=True, idle_seconds=0.1) as client, ThreadPoolExecutor() as pool:
        wait_until_unloaded(client)
        if unseen_saves:
            save_shards(saves[1], model)
            wait_for_polls(monkeypatch)
        save_shards(saves[2], model, slice(1))
        asked = pool.submit(client.text)
        eventually(lambda: client.metric("requests_waiting") == 1)
        wait_for_polls(monkeypatch)
        assert not asked.done()
        save_shards(saves[2], model, slice(1, None))
        assert asked.result() == replies[2]


@pytest.mark.parametrize("watch", [True, False])
def test_a_first_load_refuses_a_save_that_is_never_finished(tiny, model, saves, replies, monkeypatch, watch):
    with serving_models(tiny, model, watch=watch) as client:
        save_shards(saves[1], model, slice(1))
        wait_for_polls(monkeypatch)
        with monkeypatch.context() as patch:
            patch.setattr(manager, "SAVE_SECONDS", 0)
            status, code, message = refusal(client.chat(model="model"))
        assert (status, code) == (503, "checkpoint_incomplete")
        assert "has not been saved again" in message
        save_shards(saves[1], model, slice(1, None))
        assert client.text(model="model") == replies[1]


def test_a_watched_model_stays_loaded_while_its_checkpoint_is_broken(model, saves, replies, monkeypatch):
    with serving_models(model, watch=True, idle_seconds=0.01) as client:
        busy = client.service.models.lease(None, None)
        eventually(lambda: busy.deployment)
        save_shards(saves[1], model, slice(1))
        eventually(lambda: client.metric("reloads_total", outcome="failed"))
        busy.release()
        wait_for_polls(monkeypatch)
        assert client.text() == replies[0]
        save_shards(saves[1], model, slice(1, None))
        wait_until_unloaded(client)
        assert client.text() == replies[1]


def test_a_checkpoint_with_no_room_beside_the_old_one_loads_after_an_idle_unload(model, saves, replies):
    with serving_models(model, watch=True, idle_seconds=0.01, **ROOM_FOR_ONE) as client:
        busy = client.service.models.lease(None, None)
        eventually(lambda: busy.deployment)
        save_shards(saves[1], model)
        eventually(lambda: client.metric("reloads_total", outcome="failed"))
        busy.release()
        wait_until_unloaded(client)
        assert client.text() == replies[1]


def test_an_idle_model_stays_loaded_once_its_files_are_replaced(model, saves, replies, caplog):
    with serving_models(model, idle_seconds=0.01) as client:
        busy = client.service.models.lease(None, None)
        eventually(lambda: busy.deployment)
        save_shards(saves[1], model)
        busy.release()
        eventually(lambda: "stays loaded" in caplog.text)
        assert client.text() == replies[0]
        save_shards(saves[0], model)
        wait_until_unloaded(client)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def replace_keeping_times(model, saves):
    times = {path: path.stat() for path in model.iterdir()}
    save_shards(saves[1], model)
    for path, status in times.items():
        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "change",
    [
        lambda model, saves: save_shards(saves[1], model),
        lambda model, saves: save_shards(saves[1], model, slice(-1, None)),
        replace_keeping_times,
        lambda model, _: edit_json(model / "config.json", hidden_act="relu"),
        lambda model, _: shutil.rmtree(model),
    ],
)
def test_files_that_were_replaced_meanwhile_are_refused_until_they_are_back(model, saves, replies, change):
    with serving_models(model, idle_seconds=0.1) as client:
        wait_until_unloaded(client)
        change(model, saves)
        status, code, message = refusal(client.chat())
        assert (status, code) == (500, "model_load_failed")
        assert "since the model was first loaded" in message
        shutil.copytree(saves[0], model, dirs_exist_ok=True, copy_function=shutil.copyfile)
        assert client.text() == replies[0]


def test_a_config_file_that_the_settings_name_is_pinned_too(model, tmp_path):
    (tmp_path / "given.json").write_text('{"rope_theta": 500}')
    with serving_models(model, idle_seconds=0.1, model_config=[str(tmp_path / "given.json")]) as client:
        wait_until_unloaded(client)
        edit_json(tmp_path / "given.json", rope_theta=900)
        assert "given.json has been changed" in refusal(client.chat())[2]


def test_a_touch_and_a_trainers_logs_change_nothing(model, replies):
    (model / "trainer_state.json").write_text("{}")
    with serving_models(model, idle_seconds=0.1) as client:
        wait_until_unloaded(client)
        edit_json(model / "trainer_state.json", epoch=2)
        for path in model.iterdir():
            path.touch()
        assert client.text() == replies[0]


def test_an_evicted_model_does_not_come_back_with_another_adapter(tiny, model, tmp_path):
    save_adapter(tmp_path / "tuned", model)
    with serving_models(tiny, model, tmp_path / "tuned", **ROOM_FOR_ONE) as client:
        for name in ("tuned", "tiny"):
            client.text(model=name)
        save_adapter(tmp_path / "tuned", model, seed=9)
        assert "adapter_model.safetensors has been changed" in refusal(client.chat(model="tuned"))[2]


@pytest.mark.parametrize("kind", ["folders", "adapters", "files", "nanochat"])
def test_a_runs_folder_stays_at_the_step_that_was_first_loaded(saves, tmp_path, kind):
    run = tmp_path / "run"

    def save_step(step):
        if kind == "folders":
            shutil.copytree(saves[step], run / f"checkpoint-{step}")
        elif kind == "adapters":
            save_adapter(run / f"checkpoint-{step}", saves[0], seed=step)
        elif kind == "files":
            saved = save_checkpoint(run, perturbed(NanoGpt(Config())), config=vars(Config()), iter_num=step)
            saved.rename(run / f"model_{step}.pt")
        else:
            nanochat.save_run(run, step=step, state=nanochat.random_state(seed=step))

    save_step(1)
    with serving_models(run, idle_seconds=0.1) as client:
        before = client.text()
        wait_until_unloaded(client)
        save_step(2)
        assert client.text() == before
        assert client.get("/v1/models").json()["data"][0]["step"] == 1


def test_a_hub_adapter_and_its_base_stay_at_their_commits(saves, tmp_path, monkeypatch):
    def push(number):
        adapter = tmp_path / f"adapter-{number}"
        save_adapter(adapter, saves[number], seed=number)
        edit_json(adapter / "adapter_config.json", base_model_name_or_path="owner/base")
        for name, folder in {"owner/base": saves[number], "owner/tuned": adapter}.items():
            hub.push(name, {path.name: path.read_bytes() for path in folder.iterdir()})

    with running_hub() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        push(0)
        with command("owner/tuned", "--idle-seconds", "0.2") as client:
            before = client.text()
            wait_until_unloaded(client)
            push(1)
            assert client.text() == before
