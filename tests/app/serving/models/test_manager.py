"""Models that are added and removed, and the checks that every way of loading shares."""

import shutil
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from app.config.settings import Settings
from app.errors import StartupError
from app.serving.models import manager
from app.serving.models.catalog import plan
from app.serving.models.files import PinnedFiles
from app.serving.service import Service
from engine import LoadError, UnfinishedSave
from tests.support.models import engine_for, perturbed, random_model, save_model
from tests.support.puppets import hold_steps, served_runner
from tests.support.serving import eventually, running_server, serving, serving_models


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(manager, "POLL_SECONDS", 0.02)


def add(client, folder, name):
    settings = Settings(model=str(folder), served_name=(name,), device="cpu")
    return client.service.models.add(plan(settings), PinnedFiles(settings))


def listed(client):
    return [card["id"] for card in client.get("/v1/models").json()["data"]]


def test_a_service_with_no_model_answers():
    with running_server(Service(Settings())) as client:
        assert [client.get(path).status_code for path in ("/health", "/metrics")] == [200, 200]
        assert listed(client) == []
        assert [client.chat(model=name).status_code for name in (None, "any")] == [404, 404]


def test_an_added_model_loads_on_first_use_and_a_removed_one_leaves_nothing(tiny):
    with serving_models(tiny) as client:
        slot = add(client, tiny, "added")
        assert listed(client) == ["tiny", "added"]
        assert client.text(model="added") == client.text()
        with pytest.raises(StartupError, match="Two models would be served as added"):
            add(client, tiny, "added")

        client.service.models.remove(slot)
        assert (listed(client), client.chat(model="added").status_code) == (["tiny"], 404)
        assert '"added"' not in client.get("/metrics").text
        eventually(lambda: len(client.service.models.engines()) == 1)


def test_a_removed_model_finishes_its_running_request_and_is_then_freed(tiny):
    with serving_models(tiny) as client, ThreadPoolExecutor() as pool:
        expected = client.text()
        released, runner = hold_steps(client), weakref.ref(served_runner(client))
        held = pool.submit(client.text)
        eventually(lambda: client.metric("requests_running") == 1)
        client.service.models.remove(client.service.models.slots[0])
        released.set()
        assert held.result() == expected
        eventually(lambda: runner() is None)


def test_a_watched_run_that_has_diverged_is_refused_at_the_start_too(tmp_path):
    network = random_model()
    with torch.no_grad():
        network.model.norm.weight.fill_(3e38)
    with (
        pytest.raises(LoadError, match="not finite"),
        serving_models(save_model(tmp_path, network), watch=True),
    ):
        pass


def test_a_watched_model_starts_when_its_system_prompt_fills_the_queue(tiny):
    with serving_models(
        tiny, watch=True, system_prompt="Be brief. " * 50, max_batch=1, max_queue=0
    ) as client:
        eventually(lambda: client.chat().status_code == 200)


@pytest.mark.parametrize("is_finished", [True, False])
def test_the_start_never_serves_a_mix_of_two_saves(tmp_path, monkeypatch, is_finished):
    model, newer = (
        save_model(tmp_path / name, network, max_shard_size="400KB")
        for name, network in {"model": random_model(), "newer": perturbed(random_model())}.items()
    )
    shards = sorted(newer.glob("*.safetensors"))
    unsaved, load_engine = shards.copy() if is_finished else shards[:1], manager.load_engine

    def load_during_a_save(*arguments):
        engine = load_engine(*arguments)
        while unsaved:
            shard = unsaved.pop()
            shutil.copyfile(shard, model / shard.name)
        return engine

    monkeypatch.setattr(manager, "load_engine", load_during_a_save)
    if is_finished:
        with serving_models(model, watch=True) as client, serving(engine_for(newer)) as alone:
            assert client.text() == alone.text()
            assert client.metric("reloads_total") == 0
    else:
        monkeypatch.setattr(manager, "SAVE_SECONDS", 0.1)
        with pytest.raises(UnfinishedSave), serving_models(model, watch=True):
            pass
