"""Starts the process: the port, the model, the banner and uvicorn."""

import errno
import gc
import json
import logging
import os
import shlex
import socket
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import uvicorn

from app.chat.prompt.formats import named_format
from app.chat.prompt.template import Template
from app.config.settings import Settings
from app.errors import StartupError
from app.http.access import is_loopback
from app.http.factory import create_app
from app.process.logs import set_up_logging
from app.process.shutdown import DrainingServer
from app.serving.service import Service
from engine import load_engine

log = logging.getLogger("rushlight")
# Longer than clients' and proxies' own, so that they never reuse a connection as it closes.
KEEP_ALIVE_SECONDS = 75
# After the drain, for the last events to reach clients.
SHUTDOWN_SECONDS = 2
# A client that takes none of what is sent for this long loses its connection.
UNREAD_SECONDS = 60
# Each step needs the GIL a few times, and would wait 5 ms for it behind a large request.
GIL_SECONDS = 0.0005


def serve(settings: Settings) -> None:
    set_up_process(settings)
    if settings.chat_template:
        Template(named_format(settings.chat_template).template, {})  # so that a mistake is reported at once
    # Bound before the model loads, so that a port in use is reported at once.
    with port_errors(settings):
        listener = bind(settings.host, settings.port)
    with listener, load_engine(settings) as engine:
        service = Service(settings, engine)
        config = uvicorn.Config(
            create_app(service),
            interface="asgi3",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=SHUTDOWN_SECONDS,
        )
        # A full collection of everything that start-up made would pause every stream.
        gc.collect()
        gc.freeze()
        with port_errors(settings):
            listener.listen(config.backlog)
        print(banner(service, listener.getsockname()[1]), flush=True)
        warn_if_open(settings)
        DrainingServer(config, engine, settings.drain_seconds).run([listener])
    if engine.stuck:
        os._exit(0)  # the interpreter would wait for the step, or crash under it


def set_up_process(settings: Settings) -> None:
    set_up_logging(settings)
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    sys.setswitchinterval(GIL_SECONDS)


def warn_if_open(settings: Settings) -> None:
    if not settings.api_key and not is_loopback(settings.host):
        log.warning("Anyone who can reach %s may use this server. Set --api-key.", settings.host)


def bind(host: str, port: int) -> socket.socket:
    listener = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, UNREAD_SECONDS * 1000)
    listener.bind((host, port))
    return listener


@contextmanager
def port_errors(settings: Settings) -> Iterator[None]:
    try:
        yield
    except (UnicodeError, TypeError):
        raise StartupError("--host is not a valid name or address.") from None
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            raise StartupError(f"Port {settings.port} is in use. Choose another with --port.") from None
        raise StartupError(f"Cannot listen on {settings.host}:{settings.port}: {error.strerror}.") from None


def banner(service: Service, port: int) -> str:
    settings, model = service.settings, service.model
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    url = f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"
    body = shlex.quote(json.dumps({"messages": [{"role": "user", "content": "Hello!"}]}))
    key = ' -H "Authorization: Bearer $KEY"' if settings.api_key else ""
    name = ", ".join(service.names)
    size = f"{model.parameters / 1e6:,.1f}M" if model.parameters >= 1e6 else f"{model.parameters:,}"
    lines = [
        f"Rushlight is serving at {url}/v1",
        f"  chat page  {url}/",
        f"  model      {name} ({size} parameters, {model.context} tokens of context)",
        f"  precision  {model.precision} ({model.runs_on})",
        *(f"  note       {notice}" for notice in model.notices + service.prompter.format.notices),
        f"  try        curl {url}/v1/chat/completions{key} -d {body}",
    ]
    return "\n".join(lines)
