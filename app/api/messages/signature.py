"""A thinking block's signature. It proves nothing here, but it carries any thinking that is not shown."""

import base64

PREFIX = "rushlight:"


def signature_for(hidden_thinking: str) -> str:
    return PREFIX + base64.b64encode(hidden_thinking.encode()).decode()


def thinking_in(signature: str) -> str:
    """Another server's signature holds nothing that can be read."""
    if not signature.startswith(PREFIX):
        return ""
    try:
        return base64.b64decode(signature.removeprefix(PREFIX), validate=True).decode()
    except ValueError:
        return ""
