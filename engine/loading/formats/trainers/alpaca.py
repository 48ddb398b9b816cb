"""Alpaca's prompt format, in which LLMs-from-scratch and litgpt train their models to follow instructions."""

from pathlib import Path

from engine.loading.files.folder import read_text

TEMPLATE = Path(__file__).with_name("alpaca.jinja")
ABOUT_INPUT = ", paired with an input that provides further context"


def alpaca_template(mentions_input: bool = False, starts_with_bos: bool = False) -> str:
    bos = "{{- bos_token -}}\n" if starts_with_bos else ""
    about_input = ABOUT_INPUT if mentions_input else ""
    return f"{{% set about_input = {about_input!r} %}}\n{bos}{read_text(TEMPLATE)}"
