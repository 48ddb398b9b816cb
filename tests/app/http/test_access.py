import pytest

from tests.support.models import engine_for
from tests.support.serving import CHAT, serving


@pytest.fixture(scope="module")
def locked(tiny):
    with serving(engine_for(tiny), api_key=("one", "two"), cors_origin=("https://chat.example/",)) as client:
        yield client


@pytest.mark.parametrize("path", ["/v1/models", "/openapi.json", "/nothing", "/health/../v1/models"])
@pytest.mark.parametrize("authorization", [b"", b"Bearer", b"Bearer on", b"Basic one", b"Bearer \xff"])
def test_everything_needs_a_key(locked, path, authorization):
    response = locked.get(path, headers={"authorization": authorization})
    assert (response.status_code, response.json()["error"]["code"]) == (401, "invalid_api_key")


def test_any_key_opens_and_probes_need_none(locked):
    assert locked.get("/v1/models", headers={"authorization": "bearer two"}).status_code == 200
    assert [locked.get(path).status_code for path in ("/health", "/ready", "/metrics")] == [200] * 3


def test_a_preflight_needs_no_key_and_an_error_is_readable_by_the_page(locked):
    origin = {"origin": "https://chat.example"}
    asks = {"access-control-request-method": "POST", "access-control-request-headers": "x-a,x-b"}
    assert locked.options(CHAT, headers=origin | asks).headers["access-control-allow-headers"] == "x-a,x-b"
    assert locked.post(CHAT, headers=origin).headers["access-control-allow-origin"] == origin["origin"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "http://localhost:3000"}, 200),
        ({"origin": "http://[::1]"}, 200),
        ({"origin": "null"}, 403),
        ({"origin": "http://localhost.example"}, 403),
        ({"origin": "http://rebound.example", "host": "rebound.example"}, 403),
    ],
)
def test_by_default_only_local_pages_may_call(client, headers, status):
    assert client.get("/v1/models", headers=headers).status_code == status
