"""What counts as a change to a file."""

from dataclasses import replace

from engine import CheckpointPin, EngineOptions
from engine.loading.files.versions import version_of


def test_a_new_change_time_alone_is_no_write_but_misses_a_cache(tmp_path):
    (tmp_path / "file").touch()
    before = version_of(tmp_path / "file")
    after = replace(before, ctime_ns=before.ctime_ns + 1)
    assert before == after
    assert before.cache_key != after.cache_key


def test_a_pins_digest_is_the_one_that_batch_results_hold(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    (tmp_path / "blobs").mkdir()
    blob = tmp_path / "blobs" / ("0123456789abcdef" * 4)
    blob.write_bytes(b"weights")
    (tmp_path / "model.safetensors").symlink_to(blob)
    options = EngineOptions(model=str(tmp_path))
    pin = CheckpointPin(options)
    pin.open(options)
    pin.accept()
    assert pin.digest(0) == "7e41804ab108a561d3f69f5ffc582b04"
