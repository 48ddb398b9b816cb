import pytest

from tests.support.encoders import save_embedder, save_reranker
from tests.support.serving import serving_models


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("models") / "embedder", max_tokens=64)


@pytest.fixture(scope="module")
def reranker(tmp_path_factory):
    return save_reranker(tmp_path_factory.mktemp("models") / "reranker")


@pytest.fixture(scope="module")
def server(tiny, embedder, reranker):
    with serving_models(tiny, embedder, reranker, precision="float32") as client:
        yield client
