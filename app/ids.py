"""Ids for requests, responses, items and tool calls."""

import secrets


def new_id(kind: str) -> str:
    return f"{kind}_{secrets.token_hex(16)}"
