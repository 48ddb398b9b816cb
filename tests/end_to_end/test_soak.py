"""Mixed traffic against a starved cache. SOAK_SECONDS sets its length, and `-s` shows the figures."""

import os
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil

from tests.support.models import PROSE, REAL_MODEL
from tests.support.serving import CHAT, Client, command, eventually
from tests.support.tool_models import TOOLS

SECONDS = float(os.environ.get("SOAK_SECONDS", "10"))
USERS = 12
# Once it is warm, the process may only fill the rest of its KV cache and its allocator's slack.
GROWTH_MIB = 64
BAD_FIELDS = [{"temperature": 9}, {"messages": []}, {"tool_choice": "required"}, {"model": "other"}]


def visit(client, dice):
    """One request of some kind. Returns its status, or None if it was walked away from."""
    start = dice.randrange(20) * 1000
    text = PROSE[start : start + dice.choice([20, 200, 900])]
    fields = {"temperature": 1, "max_tokens": dice.choice([1, 20, 120]), "n": dice.choice([1, 1, 1, 3])}
    match dice.randrange(9):
        case 0 | 1:
            with client.open_socket(text, stream=dice.random() < 0.7, **fields):
                return time.sleep(dice.random())
        case 2:
            with client.stream("POST", CHAT, json=client.body(text, stream=True, **fields)) as slow:
                for piece in slow.iter_bytes(chunk_size=2000):
                    assert slow.is_error or b'data: {"error"' not in piece
                    time.sleep(0.1)
                return slow.status_code
        case 3:
            response = client.chat(dice.choice([text, "word " * 100_000]), **dice.choice(BAD_FIELDS))
        case 4:
            response = client.chat(text, tools=TOOLS, tool_choice="required", **fields)
        case 5:
            response = client.post("/v1/responses", json={"input": text, "max_output_tokens": 20})
        case 6:
            response = client.post("/v1/completions", json={"prompt": text, "echo": True, "logprobs": 1})
        case _:
            response = client.chat(text, stream=True, **fields)
    assert 'data: {"error"' not in response.text
    return response.status_code


def test_no_5xx_no_leak_and_gauges_back_at_zero(tmp_path):
    options = [
        "--cache-mb",
        24,
        "--max-batch",
        8,
        "--max-queue",
        2,
        "--cache-dir",
        tmp_path,
        "--cache-dir-mb",
        64,
    ]
    with command(REAL_MODEL, *options, "--device", "cpu", "--log-level", "warning") as client:
        deadline, statuses, memory = time.monotonic() + SECONDS, Counter(), []

        def user(number):
            dice = random.Random(number)
            with Client(client.url) as own:
                while time.monotonic() < deadline:
                    statuses[status := visit(own, dice)] += 1
                    time.sleep(0.5 * (status == 429))

        with ThreadPoolExecutor(USERS) as pool:
            users = [pool.submit(user, number) for number in range(USERS)]
            for _ in range(10):
                time.sleep(SECONDS / 10)
                memory.append(psutil.Process(client.process.pid).memory_info().rss >> 20)
            assert not any(each.result() for each in users)

        gauges = ("requests_running", "requests_waiting", "kv_cache_usage_ratio")
        eventually(lambda: not any(map(client.metric, gauges)))
        print(dict(statuses), "MiB:", memory, "preemptions:", client.metric("preemptions_total"))
        assert statuses[200]
        assert max(memory[3:]) <= max(memory[:3]) + GROWTH_MIB
        assert statuses.keys() <= {200, 400, 404, 429, None}
        assert client.metric("requests_total", outcome="failed") == 0
        eventually(lambda: client.metric("requests_total") == statuses.total())
