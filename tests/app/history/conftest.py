import pytest

from app.history import database
from tests.support.models import engine_for
from tests.support.serving import serving


@pytest.fixture
def client(tiny, tmp_path):
    with serving(engine_for(tiny), data_dir=str(tmp_path / "data"), api_key=("a", "b")) as client:
        client.headers["authorization"], client.file = "Bearer a", tmp_path / "data" / database.FILE_NAME
        yield client
