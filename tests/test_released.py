"""What a release promised still holds. `released.txt` lists it, and lines are only ever added there."""

import re
import subprocess
import sys
from importlib import import_module
from pathlib import Path

import pytest
from prometheus_client.parser import text_string_to_metric_families

import engine

RELEASED = (Path(__file__).parent / "released.txt").read_text().splitlines()


def released(kind):
    """Each line is a kind, a name, a colon, and the members of what is named."""
    entries = [line.removeprefix(kind).partition(": ") for line in RELEASED if line.startswith(f"{kind} ")]
    assert entries
    return {name.strip(): set(members.split()) for name, _, members in entries}


def lost(kind, current):
    gone = released(kind).keys() - current.keys()
    return gone | {
        f"{name}: {member}"
        for name, members in released(kind).items()
        for member in members - current.get(name, set())
    }


def help_of(*command):
    return subprocess.check_output([sys.executable, "-m", "app", *command, "--help"], text=True)


def flags():
    return {name: set(re.findall(r"--[a-z-]+", help_of(name))) for name in ("serve", "download", "bench")}


def routes(client):
    """Each route, with the paths of all the fields of its request and its replies."""
    document = client.get("/openapi.json").json()

    def fields(schema, path, within=()):
        if "$ref" in schema:
            # A block of a message may hold further blocks.
            if schema["$ref"] in within:
                return
            within = (*within, schema["$ref"])
            schema = document["components"]["schemas"][schema["$ref"].rpartition("/")[2]]
        for inner in [*schema.get("anyOf", ()), *([schema["items"]] if "items" in schema else ())]:
            yield from fields(inner, path, within)
        for name, inner in schema.get("properties", {}).items():
            yield f"{path}.{name}"
            yield from fields(inner, f"{path}.{name}", within)

    def members(operation):
        request = operation.get("requestBody", {}).get("content", {})
        for side, bodies in (("request", request), ("reply", operation["responses"]["200"]["content"])):
            for body in bodies.values():
                yield from fields(body["schema"], side)
        yield from (parameter["name"] for parameter in operation.get("parameters", ()))

    return {
        f"{method.upper()} {path}": set(members(operation))
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
    }


def metrics(client):
    return {
        f"{family.name} {family.type}": {label for sample in family.samples for label in sample.labels}
        for family in text_string_to_metric_families(client.get("/metrics").text)
        if family.name.startswith("rushlight_") and not family.name.endswith("_created")
    }


@pytest.mark.slow
def test_flags():
    assert lost("command", flags()) == set()


def test_routes_and_their_fields(client):
    assert lost("route", routes(client)) == set()
    assert [client.get(path).status_code for path in ("/", "/openapi.json")] == [200, 200]


def test_metrics(client):
    assert lost("metric", metrics(client)) == set()


@pytest.mark.parametrize("entry_point", released("entry"))
def test_entry_points(entry_point):
    module, _, name = entry_point.partition(":")
    assert callable(getattr(import_module(module), name))


def test_the_default_model():
    assert engine.EngineOptions().model == "HuggingFaceTB/SmolLM2-360M-Instruct"
