"""The `rushlight` command."""

import os
import sys
from typing import Any

import click
from msgspec import inspect

from app.bench.command import bench
from app.config.sources import SETTINGS, Setting, configure
from app.errors import StartupError
from engine import LoadError, locate


def as_option(setting: Setting) -> click.Option:
    """Values stay text here, so that `configure` checks them alike wherever they come from."""
    description = setting.description
    if isinstance(setting.kind, inspect.BoolType):
        # With neither flag it is None, so that a variable or the file decides.
        off = setting.flag.replace("--", "--no-")
        return click.Option([f"{setting.flag}/{off}"], default=None, help=description)
    if setting.default not in (None, ()):
        description += f" [default: {setting.default}]"
    if setting.repeatable:
        description += " [repeatable]"
    kinds = {inspect.IntType: "N", inspect.FloatType: "X"}
    return click.Option(
        [setting.flag],
        multiple=setting.repeatable,
        metavar="|".join(setting.choices) or kinds.get(type(setting.kind), "TEXT"),
        help=description,
    )


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="rushlight")
def rushlight() -> None:
    """A fast OpenAI-compatible chat server for small models."""


@rushlight.command("serve", params=[as_option(setting) for setting in SETTINGS.values()])
@click.argument("names", metavar="[MODEL [ADAPTER]...]", nargs=-1)
@click.option("--config", metavar="FILE", help="A TOML file of settings.")
def serve_command(names: tuple[str, ...], config: str | None, **flags: Any) -> None:
    """Serve MODEL behind the OpenAI API, and each LoRA ADAPTER of it under its folder's name.

    Each option can also be set as RUSHLIGHT_<NAME>, or in the --config file.
    """
    if names:
        flags["model"] = names[0] or flags["model"]
        flags["adapter"] = (*names[1:], *flags["adapter"])
    settings = configure(flags, os.environ, config)
    # The HTTP stack is slow to import, and `--help` or a mistyped setting should not wait for it.
    from app.process.server import serve

    serve(settings)


@rushlight.command()
@click.argument("model")
@click.option("--revision", metavar="TEXT", help=SETTINGS["revision"].description)
def download(model: str, revision: str | None) -> None:
    """Fetch MODEL from the hub, so that it can be served with no network."""
    click.echo(locate(model, revision))


rushlight.add_command(bench)


def main() -> None:
    try:
        rushlight(prog_name="rushlight", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message())
    except click.ClickException as error:
        sys.exit(f"rushlight: {error.format_message()}")
    except (StartupError, LoadError) as error:
        sys.exit(f"rushlight: {error}")
    except click.Abort:
        sys.exit(130)
