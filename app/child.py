"""The other end of launcher.py: a server that reports to its parent, and ends when that does."""

import json
import os
import sys
import threading
import time
from typing import TextIO

from app.config.sources import configure
from app.errors import StartupError
from engine import LoadError

# What suits a notebook or a test, unless the caller says otherwise.
DEFAULTS = {"port": 0, "drain_seconds": 0}
POLL_SECONDS = 0.25


def serve_for_parent(report_descriptor: int) -> None:
    order = json.load(sys.stdin)
    threading.Thread(target=end_with_parent, args=(order["parent"],), name="parent", daemon=True).start()
    flags = DEFAULTS | order["settings"]
    file = flags.pop("config", None)
    with os.fdopen(report_descriptor, "w") as reports:
        try:
            settings = configure(flags, os.environ, file, defaults={"log_level": "warning"})
            # A mistyped setting should not wait for the HTTP stack.
            from app.process.banner import start_up_notices
            from app.process.server import serve

            serve(settings, lambda service, url: report(reports, url=url, notices=start_up_notices(service)))
        except (StartupError, LoadError) as error:
            report(reports, error=str(error))


def report(reports: TextIO, **facts: object) -> None:
    print(json.dumps(facts), file=reports, flush=True)


def end_with_parent(parent: int) -> None:
    """A closed pipe would not tell, since a process that the parent has forked keeps it open."""
    while os.getppid() == parent:
        time.sleep(POLL_SECONDS)
    os._exit(0)
