"""A page of stored items, of a conversation or of a response's input."""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from app.api.responses.item_structs import Item
from app.history.store import PageRange


class Page(Struct):
    after: str | None = None
    limit: Annotated[int, Meta(ge=1, le=100)] = 20
    order: Literal["asc", "desc"] = "desc"

    @property
    def range(self) -> PageRange:
        return PageRange(self.after, self.limit, newest_first=self.order == "desc")


class ItemList(Struct, tag_field="object", tag="list"):
    data: list[Item]
    first_id: str | None
    last_id: str | None
    has_more: bool


def listing(items: list[Item], has_more: bool) -> ItemList:
    if not items:
        return ItemList([], None, None, has_more)
    return ItemList(items, items[0].id, items[-1].id, has_more)
