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


@pytest.mark.parametrize("path", ["/v1/models", "/metrics", "/v1/responses/resp_1", "/", "/nothing"])
@pytest.mark.parametrize(
    "host", ["rebound.example:8000", "localhost.example", "127.0.0.1.example", "10.0.0.1", ""]
)
def test_a_page_that_rebinds_its_name_to_loopback_reads_nothing(client, path, host):
    response = client.get(path, headers={"host": host})
    assert (response.status_code, response.json()["error"]["code"]) == (403, "host_not_allowed")


@pytest.mark.parametrize(
    "host", ["localhost", "LOCALHOST:80", "127.0.0.2:8000", "[::1]:8000", "[::1]", "a.localhost"]
)
def test_every_name_of_loopback_is_answered(client, host):
    assert client.get("/v1/models", headers={"host": host}).status_code == 200


@pytest.mark.parametrize(
    ("settings", "statuses"),
    [
        ({"cors_origin": ("https://Chat.example:8443/",)}, [200, 403]),
        ({"cors_origin": ("*",)}, [200, 200]),
        ({"api_key": ("one",)}, [200, 200]),
        ({"host": "0.0.0.0"}, [200, 200]),
    ],
)
def test_the_settings_under_which_a_proxy_may_pass_its_host_on(tiny, settings, statuses):
    with serving(engine_for(tiny), **settings) as client:
        client.headers["authorization"] = "Bearer one"
        hosts = ("chat.example", "other.example")
        assert [client.get("/v1/models", headers={"host": host}).status_code for host in hosts] == statuses
