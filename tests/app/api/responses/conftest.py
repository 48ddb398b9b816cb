import openai
import pytest

from tests.support.models import engine_for
from tests.support.serving import serving
from tests.support.tool_models import tool_model


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """An engine to script, a plain client, and an SDK that checks every reply against its own types."""
    engine = engine_for(tool_model(tmp_path_factory.mktemp("responses"), "hermes"))
    with serving(engine, served_name=("m",)) as client:
        sdk = openai.OpenAI(base_url=f"{client.url}/v1", api_key="k", _strict_response_validation=True)
        yield engine, client, sdk
