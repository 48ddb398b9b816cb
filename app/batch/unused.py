"""Finds the models that a batch was given, and that none of its lines would use."""

from collections.abc import Callable, Collection

from app.errors import StartupError
from app.serving.models.registry import ModelRegistry


def check_all_are_used(
    models: ModelRegistry,
    is_named_by_a_line: Callable[[str], bool],
    from_flags: Collection[str],
    warn: Callable[[str], None],
) -> None:
    """A settings file may be a server's too, so an adapter that it lists gets only a warning."""
    for listing in models:
        is_default = listing is next(each for each in models if each.task == listing.task)
        name, slot = listing.names[0], models.slot_of(listing)
        users = [listing] if listing.adapter else slot.listings  # a base is used through its adapters too
        if is_default or any(is_named_by_a_line(each) for user in users for each in user.names):
            continue
        kind = "adapter" if listing.adapter else "model"
        finding = f"""No line uses the {kind} {name}. A line selects it with "model": "{name}" in its body."""
        if listing.adapter and (given := slot.settings.adapter[listing.adapter - 1]) in from_flags:
            raise StartupError(f"{finding} To run every line on it, give it alone: --model {given}.")
        warn(finding)
