"""Rushlight, a fast OpenAI-compatible chat server: `serve` for Python programs, and the command.

This module imports only the standard library, so a program that has its own `app` or `engine` may use it.
"""

import atexit
import json
import os
import signal
import subprocess
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from typing import Any, Self

__all__ = ["Server", "StartupError", "main", "serve"]
INTERRUPTED = 130  # the exit status that shells use for Ctrl-C
STOP_SECONDS = 10


class StartupError(RuntimeError):
    """The server did not start. The message is the one that the command would print."""


class Server:
    """A server in a child process. It stops at the end of a `with` block, or else with this process."""

    def __init__(self, process: "subprocess.Popen[bytes]") -> None:
        self.base_url = ""  # it ends in /v1
        self.notices: list[str] = []  # what the banner of `rushlight serve` would note
        self.pid = process.pid
        self._process = process
        atexit.register(self.close)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<rushlight.Server at {self.base_url}>"

    def close(self) -> None:
        atexit.unregister(self.close)
        self._process.terminate()
        try:
            self._process.wait(STOP_SECONDS)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()


def serve(
    model: str | os.PathLike[str] | None = None, *more: str | os.PathLike[str], **settings: Any
) -> Server:
    """Start a server on a free port, and wait until it is ready.

    The arguments are those of `rushlight serve`, as in `serve("owner/repo", max_batch=8)`.
    """
    if more and "models" in settings:
        raise StartupError("Give further models either as arguments or in `models`.")
    order = {"parent": os.getpid(), "settings": {"model": model, "models": more, **settings}}
    encoded_order = json.dumps(order, default=os.fspath).encode()
    reading, writing = os.pipe()
    with os.fdopen(reading, "rb") as reports:
        with os.fdopen(writing, "wb"):
            # In a session of its own, it outlives a Ctrl-C or a notebook's interrupt that is meant for us.
            process = subprocess.Popen(
                [sys.executable, "-P", __file__, "child", str(writing)],
                stdin=subprocess.PIPE,
                pass_fds=[writing],
                start_new_session=True,
            )
        server = Server(process)
        try:
            assert process.stdin
            with process.stdin:
                process.stdin.write(encoded_order)  # any user may read a command line, and this may hold keys
            report = json.loads(reports.readline() or "{}")
            if "url" not in report:
                crash = "The server ended with status {} as it started. Its standard error has the cause."
                raise StartupError(report.get("error") or crash.format(process.wait()))
        except BaseException:
            server.close()
            raise
    server.base_url = f"{report['url']}/v1"
    server.notices = report["notices"]
    # This process prints them, because a notebook may not show what a child writes.
    for notice in server.notices:
        print(notice, file=sys.stderr)
    return server


def main() -> None:
    # Python's own handler would print a traceback for a Ctrl-C during the imports, which take seconds.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
    _import_own("engine")
    _import_own("app")
    from app import cli

    cli.main()


def _import_own(package: str) -> None:
    """Take the package beside this file, though a user's of that name may come first on the path."""
    if package not in sys.modules:
        spec = PathFinder.find_spec(package, [str(Path(__file__).parent)])
        assert spec
        assert spec.loader
        sys.modules[package] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[package])


if __name__ == "__main__":
    main()
