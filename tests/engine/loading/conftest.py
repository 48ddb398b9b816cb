import huggingface_hub
import pytest
from huggingface_hub import constants

from tests.support.hub import running_hub


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with running_hub() as hub:
        # The client reads its environment only when it is imported.
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "ENDPOINT", hub.url)
        monkeypatch.setattr(huggingface_hub.hf_api.api, "endpoint", hub.url)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "wrong")
        # A busy machine must not make this hub look as if it hangs.
        monkeypatch.setattr("engine.loading.hub.repository.BRIEF_SECONDS", 30)
        yield hub
