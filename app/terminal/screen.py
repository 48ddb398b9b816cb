"""Writes a reply to the terminal as it streams."""

import re
import sys

import click

from app.terminal.client import Delta

# A model's text must not be able to move the cursor, or to give the terminal any other command.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


class Screen:
    """The answer goes to standard output. Notes go to standard error, so a pipe gets the answer alone."""

    def __init__(self, shows_reasoning: bool) -> None:
        self._shows_reasoning = shows_reasoning
        self._is_in_line = False
        self._is_reasoning = False

    def show(self, delta: Delta) -> None:
        if delta.reasoning and self._shows_reasoning:
            self._write(delta.reasoning, is_reasoning=True)
        if delta.text:
            self._write(delta.text, is_reasoning=False)
        if delta.note:
            self.note(delta.note)

    def note(self, text: str) -> None:
        self.end_line()
        click.secho(CONTROL_CHARACTERS.sub("", text), dim=True, err=True)

    def end_line(self) -> None:
        if self._is_in_line:
            click.echo()
        self._is_in_line = False

    def _write(self, text: str, is_reasoning: bool) -> None:
        if is_reasoning != self._is_reasoning:
            self.end_line()
        if sys.stdout.isatty():
            text = CONTROL_CHARACTERS.sub("", text)
        self._is_reasoning, self._is_in_line = is_reasoning, not text.endswith("\n")
        click.echo(click.style(text, dim=True) if is_reasoning else text, nl=False)
