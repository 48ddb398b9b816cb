"""Rushlight, a fast OpenAI-compatible chat server. This module is the `rushlight` command's entry point."""

import os
import signal

__all__ = ["main"]
INTERRUPTED = 130  # the exit status that shells use for Ctrl-C


def main() -> None:
    # Python's own handler would print a traceback for a Ctrl-C during the imports, which take seconds.
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, lambda *_: os._exit(INTERRUPTED))
    from app import cli

    cli.main()
