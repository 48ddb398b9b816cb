"""A cache hit would tell one API key what another has sent."""

from tests.support.models import PROSE, engine_for
from tests.support.serving import CHAT, serving

KEYS = ["first-key-0123456789", "second-key-0123456789"]
SECRET = PROSE[:400]


def cached(client, key, prompt=SECRET, **fields):
    reply = client.post(CHAT, json=client.body(prompt, **fields), headers={"x-api-key": key})
    return reply.raise_for_status().json()["usage"]["prompt_tokens_details"]["cached_tokens"]


def test_a_key_hits_only_its_own_prefixes(tiny):
    with serving(engine_for(tiny), api_key=KEYS) as client:
        assert [cached(client, key) for key in KEYS] == [0, 0]
        assert all(cached(client, key) > 64 for key in KEYS)
        assert [cached(client, key, cache_salt="same") for key in KEYS] == [0, 0]


def test_keys_share_the_servers_system_prompt_and_nothing_after_it(tiny):
    with serving(engine_for(tiny), api_key=KEYS, system_prompt="Be kind. " * 30) as client:
        cached(client, KEYS[0])
        system_tokens = cached(client, KEYS[1], "Another question")
        assert system_tokens > 64
        assert cached(client, KEYS[1]) == system_tokens < cached(client, KEYS[0])


def test_a_key_hits_only_its_own_prefixes_on_disk(tiny, tmp_path):
    hits = []
    for key in (KEYS[0], KEYS[1], KEYS[0]):
        with serving(engine_for(tiny, cache_dir=tmp_path), api_key=[key]) as client:
            hits.append(cached(client, key, SECRET * 3) > 0)
    assert hits == [False, False, True]
