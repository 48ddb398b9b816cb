"""What the server prints when it is ready."""

import json
import shlex

from app.serving.served_model import ServedModel
from app.serving.service import Service


def banner(service: Service, port: int) -> str:
    settings = service.settings
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    body = shlex.quote(json.dumps({"messages": [{"role": "user", "content": "Hello!"}]}))
    key = ' -H "Authorization: Bearer $KEY"' if settings.api_key else ""
    lines = [
        f"Rushlight is serving at {url}/v1",
        f"  chat page  {url}/",
        *(line for served in service.models for line in describe(served)),
        f"  try        curl {url}/v1/chat/completions{key} -d {body}",
    ]
    return "\n".join(lines)


def describe(served: ServedModel) -> list[str]:
    model, dialect = served.model, served.prompter.dialect
    markers = dialect.markers
    size = f"{model.parameters / 1e6:,.1f}M" if model.parameters >= 1e6 else f"{model.parameters:,}"
    names = ", ".join(served.names)
    facts = [] if served.adapter else [f"{size} parameters", f"{model.context} tokens of context"]
    if model.base:
        facts.append(f"an adapter of {model.base}")
    if model.step is not None:
        facts.append(f"step {model.step}")
    return [
        f"  model      {names} ({', '.join(facts)})",
        *([] if served.adapter else [f"  precision  {model.precision} ({model.runs_on})"]),
        f"  tools      {served.prompter.tool_dialect.describe_calls()}",
        *([f"  reasoning  {markers.open} … {markers.close}"] if dialect.is_known_to_reason else []),
        *(f"  note       {notice}" for notice in model.notices + served.prompter.format.notices),
    ]
