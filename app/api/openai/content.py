"""A message's content, which is a string or a list of parts."""

from collections.abc import Sequence
from typing import Any

from msgspec import Struct

from app.errors import ApiError, required

TEXT_PARTS = ("text", "refusal", "input_text", "output_text", "reasoning_text", "summary_text")
IMAGE_PARTS = ("image_url", "input_image", "image", "image_embeds", "computer_screenshot")
IMAGE_NOTE = "[An image was left out here, because this model cannot see images.]"
# The roles that chat templates know by another name.
ROLES = {"developer": "system", "function": "tool"}


class ContentPart(Struct):
    type: str = "text"
    text: str | None = None
    refusal: str | None = None


class DroppedImages:
    """Counts the images that a note has replaced.

    Clients resend their history, so refusing an image there would end the chat for good.
    Only an image in the newest user message is refused. For that message, callers pass None for this.
    """

    def __init__(self) -> None:
        self.count = 0


def image_note(dropped: DroppedImages | None, param: str) -> str:
    if dropped is None:
        raise unreadable("This model reads only text, not images. Remove the image.", param)
    dropped.count += 1
    return IMAGE_NOTE


def notes_for(images: Sequence[Any] | None, dropped: DroppedImages | None, param: str) -> list[str]:
    """For Ollama's spelling, a list of `images` beside a message's content."""
    return [image_note(dropped, f"{param}.images") for _ in images or ()]


def text_of(content: str | list[ContentPart], param: str, dropped: DroppedImages | None = None) -> str:
    return "\n".join(texts_of(content, param, dropped))


def texts_of(content: str | list[ContentPart], param: str, dropped: DroppedImages | None = None) -> list[str]:
    if isinstance(content, str):
        return [content]
    return [text_in_part(part, f"{param}[{index}]", dropped) for index, part in enumerate(content)]


def text_in_part(part: ContentPart, param: str, dropped: DroppedImages | None) -> str:
    if part.type in IMAGE_PARTS:
        return image_note(dropped, param)
    if part.type not in TEXT_PARTS:
        message = f"This model reads only text, not audio or files. Remove the {part.type[:40]!r} part."
        raise unreadable(message, param)
    field = "refusal" if part.type == "refusal" else "text"
    text: str | None = getattr(part, field)
    if text is None:
        raise required(f"{param}.{field}")
    return text


def unreadable(message: str, param: str) -> ApiError:
    return ApiError(message, param=param, code="unsupported_content")
