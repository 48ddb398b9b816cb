import shutil

import pytest

from engine import CheckpointWatch, EngineOptions, LoadError
from tests.support.adapters import save_adapter
from tests.support.models import engine_for, random_model, save_model


def watch_of(path):
    return CheckpointWatch(EngineOptions(model=str(path)))


def write(path, content=b"x"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content)


def notices(watch):
    """A change is reported once, when a second poll has found it at rest."""
    polls = [watch.poll() for _ in range(3)]
    assert polls in ([False] * 3, [False, True, False])
    return any(polls)


@pytest.mark.parametrize(
    ("name", "is_noticed"),
    [
        ("ckpt.pt", True),
        ("checkpoint-20/model.safetensors", True),
        ("base_checkpoints/d4/meta_000020.json", True),
        ("tokenizer.json", True),
        ("ckpt.json", True),
        ("checkpoint-10/optimizer.pt", False),
        ("optim_000020_rank0.pt", False),
        ("metrics.json", False),
        ("runs/events.out.tfevents.1", False),
        (".tmp/model.safetensors", False),
    ],
)
def test_what_counts_in_a_folder(tmp_path, name, is_noticed):
    write(tmp_path / "ckpt.pt")
    watch = watch_of(tmp_path)
    write(tmp_path / name, b"new")
    assert notices(watch) == is_noticed


def test_a_file_is_left_alone_while_it_grows_and_when_it_is_deleted(tmp_path):
    write(tmp_path / "ckpt.pt")
    watch = watch_of(tmp_path / "ckpt.pt")
    write(tmp_path / "best.pt")
    assert not notices(watch)
    for size in range(2, 6):
        write(tmp_path / "ckpt.pt", b"x" * size)
        assert not watch.poll()
    assert watch.poll()
    (tmp_path / "ckpt.pt").unlink()
    assert not notices(watch)
    write(tmp_path / "ckpt.pt")
    assert notices(watch)


def test_a_link_that_is_pointed_elsewhere(tmp_path):
    for name in "ab":
        write(tmp_path / name / "model.safetensors")
    (tmp_path / "latest").symlink_to("a")
    watch = watch_of(tmp_path / "latest")
    (tmp_path / "latest").unlink()
    (tmp_path / "latest").symlink_to("b")
    assert notices(watch)


@pytest.mark.parametrize("name", ["model_{}.pt", "checkpoint-{}/model.safetensors"])
def test_a_named_step_is_followed_by_those_that_appear_later(tmp_path, name):
    for step in (8, 9):
        write(tmp_path / name.format(step))
    watch = watch_of(tmp_path / name.format(8).partition("/")[0])
    write(tmp_path / "step_99.pt")
    assert not notices(watch)
    write(tmp_path / name.format(10))
    assert notices(watch)
    assert watch.options.model == str(tmp_path / name.format(10).partition("/")[0])


def test_a_step_that_is_not_finished_loads_nothing(tiny, tmp_path):
    save_adapter(tmp_path / "checkpoint-1", tiny)
    write(tmp_path / "checkpoint-1" / "trainer_state.json", b'{"epoch": 1}')
    watch, served = watch_of(tmp_path), engine_for(tmp_path).models
    save_adapter(tmp_path / "checkpoint-2", tiny)
    assert notices(watch)
    assert not watch.is_stale(served)
    write(tmp_path / "checkpoint-2" / "trainer_state.json", b'{"epoch": 1}')
    assert notices(watch)
    assert watch.is_stale(served)


def test_shards_of_two_saves_are_never_mixed(tmp_path):
    folder = save_model(tmp_path / "model", random_model(), max_shard_size="400KB")
    newer = save_model(tmp_path / "newer", random_model(), max_shard_size="400KB")
    first, *rest = sorted(newer.glob("*.safetensors"))
    watch, served = watch_of(folder), engine_for(folder).models
    shutil.copy(first, folder)
    assert notices(watch)
    with pytest.raises(LoadError, match="has not been saved again"):
        watch.is_stale(served)

    for shard in rest:
        shutil.copy(shard, folder)
    assert notices(watch)
    assert watch.is_stale(served)
    shutil.copy(first, folder)
    with pytest.raises(LoadError, match="changed while it was loading"):
        watch.accept(served)
