"""Starts the process: the port, the model, the banner and uvicorn."""

import errno
import gc
import json
import logging
import os
import shlex
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from app.errors import StartupError
from app.factory import create_app
from app.prompt.formats import chat_format, named_format
from app.prompt.template import Template
from app.settings import Settings
from engine import Model, load_engine

# Longer than clients' and proxies' own, so that they never reuse a connection as it closes.
KEEP_ALIVE_SECONDS = 75
SHUTDOWN_SECONDS = 10


def serve(settings: Settings) -> None:
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("rushlight").setLevel(settings.log_level.upper())
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    if settings.chat_template:
        Template(named_format(settings.chat_template).template, {})  # so that a mistake is reported at once
    # Bound before the model loads, so that a port in use is reported at once.
    with port_errors(settings):
        listener = bind(settings.host, settings.port)
    with listener, load_engine(settings) as engine:
        config = uvicorn.Config(
            create_app(settings, engine),
            interface="asgi3",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        # A full collection of everything that start-up made would pause every stream.
        gc.freeze()
        with port_errors(settings):
            listener.listen(config.backlog)
        print(banner(settings, engine.model, listener.getsockname()[1]), flush=True)
        uvicorn.Server(config).run([listener])


def bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    listener.bind((host, port))
    return listener


@contextmanager
def port_errors(settings: Settings) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"Port {settings.port} is in use. Choose another with --port.") from None
        raise StartupError(f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}.") from None


def banner(settings: Settings, model: Model, port: int) -> str:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    body = shlex.quote(json.dumps({"messages": [{"role": "user", "content": "Hello!"}]}))
    key = ' -H "Authorization: Bearer $KEY"' if settings.api_key else ""
    name = ", ".join(settings.served_name) or model.name
    size = f"{model.parameters / 1e6:,.1f}M" if model.parameters >= 1e6 else f"{model.parameters:,}"
    lines = [
        f"Rushlight is serving at {url}/v1",
        f"  model      {name} ({size} parameters, {model.context} tokens of context)",
        f"  precision  {model.precision} ({model.runs_on})",
        *(
            f"  note       {notice}"
            for notice in model.notices + chat_format(settings.chat_template, model).notices
        ),
        f"  try        curl {url}/v1/chat/completions{key} -d {body}",
    ]
    return "\n".join(lines)
