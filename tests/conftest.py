import os

import pytest
import torch

# Without a card, Triton's interpreter runs the kernels on the CPU. Triton reads this when it is imported.
os.environ["TRITON_INTERPRET"] = "0" if torch.cuda.is_available() else "1"

import transformers
from hypothesis import settings

from tests.support.models import REAL_MODEL, engine_for, random_model, save_model
from tests.support.serving import command, serving

settings.register_profile("quick", derandomize=True, deadline=None, database=None)
settings.load_profile("quick")
transformers.logging.disable_progress_bar()


# The fixtures that download a model or start the command.
SLOW_FIXTURES = {"real", "real_pair", "byte_level_pair"}


def pytest_collection_modifyitems(items):
    for item in items:
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)


@pytest.fixture(scope="session", autouse=True)
def own_data_folder(tmp_path_factory):
    """So that no test stores anything in the user's."""
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("data")
        patch.setenv("RUSHLIGHT_DATA_DIR", str(folder))
        patch.setenv("RUSHLIGHT_WEIGHTS_CACHE", str(folder / "weights"))
        patch.setattr("engine.loading.runners.weights_cache.user_cache_path", lambda _: folder)
        patch.setattr("app.config.settings.user_data_path", lambda _: folder)
        yield


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a tiny random Llama."""
    return save_model(tmp_path_factory.mktemp("models") / "tiny", random_model())


@pytest.fixture(scope="session")
def client(tiny):
    with serving(engine_for(tiny)) as client:
        yield client


@pytest.fixture(scope="session")
def real():
    """The command itself, serving a real model.

    Tests rely on what it says. w8a8 rounds in another way on another CPU, and so tips near ties.
    """
    with command(REAL_MODEL, "--precision", "int8") as client:
        yield client
