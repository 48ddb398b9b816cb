import pytest

from app.config.sources import configure
from engine import EngineOptions, LoadError
from engine.loading.formats.model_config import given_config


def test_values_have_their_types_and_later_entries_win(tmp_path):
    file = tmp_path / "lr=3e-4.json"
    file.write_text('{"n_head": 2, "bias": true}', encoding="utf-8-sig")
    entries = (str(file), "n_head=4", "eps=1e-5", "p=.5", "base=10_000", "tied=False", "act=relu", "a=[1, 2]")
    assert given_config(EngineOptions(model_config=entries)) == {
        "n_head": 4, "bias": True, "eps": 1e-5, "p": 0.5, "base": 10000, "tied": False, "act": "relu",
        "a": [1, 2],
    }  # fmt: skip


def test_an_entry_that_is_neither_a_pair_nor_a_file_is_refused():
    with pytest.raises(LoadError, match="n_head:4 is neither"):
        given_config(EngineOptions(model_config=("n_head:4",)))


@pytest.mark.parametrize("line", ['model_config = "shape.json"', 'model_config = {n_head = 4, act = "relu"}'])
def test_the_settings_file_holds_a_table_or_names_a_file_beside_it(tmp_path, line):
    (tmp_path / "shape.json").write_text('{"n_head": 4, "act": "relu"}')
    (tmp_path / "settings.toml").write_text(line)
    assert given_config(configure({}, {}, str(tmp_path / "settings.toml"))) == {"n_head": 4, "act": "relu"}
