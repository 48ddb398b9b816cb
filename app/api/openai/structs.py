"""Small types that several protocols share. In any struct, a field that is UNSET is left out of the JSON."""

from typing import Annotated

from msgspec import Meta, Struct

Metadata = Annotated[dict[str, Annotated[str, Meta(max_length=512)]], Meta(max_length=16)]
ToolName = Annotated[str, Meta(min_length=1, max_length=128)]


class StreamOptions(Struct):
    include_usage: bool | None = None
