"""Small types that several protocols share. In any struct, a field that is UNSET is left out of the JSON."""

from typing import Annotated, TypeVar, cast

import msgspec
from msgspec import Meta, Struct

T = TypeVar("T")
Metadata = Annotated[dict[str, Annotated[str, Meta(max_length=512)]], Meta(max_length=16)]
ToolName = Annotated[str, Meta(min_length=1, max_length=128)]


class StreamOptions(Struct):
    include_usage: bool | None = None


def encoded(value: T) -> T:
    """A value as its JSON, which msgspec later copies into the reply as it is. Nothing else may read it.

    A reply can have millions of logprobs or floats. As objects they take several times the memory, and
    encoding them all at the end would pause every stream.
    """
    return cast(T, msgspec.Raw(msgspec.json.encode(value)))
