"""The files in config/ and openapi/, against the programs that read them."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import yaml

from tests.support.models import engine_for
from tests.support.programs import free_port, listening, need
from tests.support.puppets import Gate
from tests.support.serving import CHAT, eventually, serving

ROOT = Path(__file__).parents[2]


def test_prometheus_scrapes_the_server_and_every_query_has_data(client, tmp_path):
    need("prometheus", "promtool")
    config = shutil.copytree(ROOT / "config/prometheus", tmp_path / "config") / "prometheus.yml"
    subprocess.run(["promtool", "check", "config", config], check=True)
    text = config.read_text().replace("rushlight:8000", client.url.removeprefix("http://"))
    config.write_text(text.replace("scrape_interval: 5s", "scrape_interval: 200ms"))

    panels = json.loads((ROOT / "config/grafana/dashboard.json").read_text())["panels"]
    queries = [
        target["expr"].replace("$__rate_interval", "1m").replace("$model", ".*")
        for panel in panels
        for target in panel["targets"]
    ]
    rules = yaml.safe_load((config.parent / "alerts.yml").read_text())["groups"][0]["rules"]
    queries += [re.sub(r"[<>] [\d.]+$", "", rule["expr"]) for rule in rules]  # without their thresholds

    port = free_port()
    line = [
        f"--config.file={config}",
        f"--storage.tsdb.path={tmp_path}",
        f"--web.listen-address=127.0.0.1:{port}",
    ]
    with listening(["prometheus", *line], port) as prometheus:

        def has_data(query):
            client.reply()
            answer = prometheus.get("/api/v1/query", params={"query": query})
            results = answer.json()["data"]["result"] if answer.is_success else []
            return results and all(result["value"][1] != "NaN" for result in results)

        for query in queries:
            eventually(lambda query=query: has_data(query))
    assert len(queries) > 15


def test_a_stream_passes_a_default_nginx_token_by_token(tiny, tmp_path):
    need("nginx")
    engine, port = engine_for(tiny, draft_tokens=0), free_port()
    gate = Gate(engine)
    with serving(engine) as client:
        folders = "".join(
            f"{kind}_temp_path {tmp_path};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        server = f"server {{ listen 127.0.0.1:{port}; location / {{ proxy_pass {client.url}; }} }}"
        top = f"daemon off; master_process off; pid {tmp_path}/pid; error_log stderr; events {{}}"
        (tmp_path / "nginx.conf").write_text(f"{top} http {{ access_log off; {folders} {server} }}")
        body = client.body(stream=True, logit_bias={"70": 100})
        with (
            listening(["nginx", "-c", tmp_path / "nginx.conf"], port) as proxy,
            proxy.stream("POST", CHAT, json=body) as reply,
        ):
            pieces = (line for line in reply.iter_lines() if '"content":"d"' in line)
            for _ in range(3):
                gate.let(1)  # a buffering proxy would now wait for ever
                assert next(pieces)
            gate.let()


def test_schemathesis_finds_no_5xx_and_no_reply_off_the_spec(client, tmp_path):
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = ["--checks", checks, "--max-examples", "25", "--seed", "1", "--phases", "fuzzing"]
    line = [
        Path(sys.executable).parent / "schemathesis",
        "run",
        ROOT / "openapi/openapi.json",
        "--url",
        client.url,
    ]
    ended = subprocess.run(
        [*line, *options, "--suppress-health-check", "all"], cwd=tmp_path, capture_output=True, text=True
    )
    assert ended.returncode == 0, ended.stdout[-5000:]
