import shutil
import subprocess

import pytest

from tests.support.models import engine_for
from tests.support.serving import serving


def test_metrics_agree_with_the_replies(tiny):
    with serving(engine_for(tiny)) as client:
        replies = [client.reply("Hello " * 20, ignore_eos=True) for _ in range(2)]
        usage, timings = ([reply[key] for reply in replies] for key in ("usage", "timings"))
        expected = {
            "prompt_tokens_total": sum(each["prompt_tokens"] for each in usage),
            "cached_prompt_tokens_total": usage[1]["prompt_tokens_details"]["cached_tokens"],
            "generated_tokens_total": 16,
            "inter_token_seconds_count": 14,
            "inter_token_seconds_sum": sum(each["predicted_ms"] for each in timings) / 1000,
            "queue_seconds_count": 2,
            "request_seconds_count": 2,
            "preemptions_total": 0,
            "time_to_first_token_seconds_sum": sum(each["time_to_first_token_ms"] for each in timings) / 1000,
            "tokens_per_second_sum": sum(each["predicted_per_second"] for each in timings),
        }
        seen = {name: client.metric(name, model="tiny") for name in expected}
    assert seen == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert expected["cached_prompt_tokens_total"] > 0


@pytest.mark.skipif(not shutil.which("promtool"), reason="needs promtool")
def test_promtool_finds_no_fault(client):
    checked = subprocess.run(["promtool", "check", "metrics"], input=client.get("/metrics").content)
    assert checked.returncode == 0
