"""Rushlight, a fast OpenAI-compatible chat server: `serve` for Python programs, and the command.

Importing this module imports neither `app` nor `engine`, so a program that has its own may use it.
"""

import os
import signal
import sys
from importlib.machinery import PathFinder
from importlib.util import module_from_spec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["Server", "StartupError", "main", "serve"]
INTERRUPTED = 130  # the exit status that shells use for Ctrl-C
HERE = Path(__file__).parent


def _import_from(folder: Path, name: str) -> ModuleType:
    """Import a module from this folder, though a user's of that name may come first on the path."""
    if name not in sys.modules:
        spec = PathFinder.find_spec(name, [str(folder)])
        assert spec
        assert spec.loader
        sys.modules[name] = module_from_spec(spec)
        spec.loader.exec_module(sys.modules[name])
    return sys.modules[name]


if TYPE_CHECKING:
    from app.launcher import Server, StartupError, serve
else:
    _launcher = _import_from(HERE / "app", "rushlight.launcher")
    Server, StartupError, serve = _launcher.Server, _launcher.StartupError, _launcher.serve
    # Tracebacks, `help` and pickle should use the public names.
    Server.__module__ = StartupError.__module__ = serve.__module__ = "rushlight"


def main() -> None:
    # Python's own handler would print a traceback for a Ctrl-C during the imports, which take seconds.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
    _import_from(HERE, "engine")
    _import_from(HERE, "app")
    from app import cli

    cli.main()


if __name__ == "__main__":
    main()
