"""Tells the settings that may share a file of results from those that may not."""

from typing import Any

import msgspec
from msgspec.structs import asdict

from app.config.model_settings import SERVER_WIDE
from app.config.settings import Settings

# These say how the work is done, and not what is asked of which model, so a resumed run may change them.
MAY_CHANGE = (
    *SERVER_WIDE, "device", "instruction_set", "gpu_kernels", "max_batch", "max_queue", "draft_tokens",
    "draft_model", "stall_seconds", "cache_mb", "weights_cache", "weights_cache_mb", "idle_seconds", "watch",
)  # fmt: skip
# Where nothing is truncated, these only decide which lines fit.
OF_ROOM = ("context", "overflow")


def fingerprints(settings: Settings) -> list[bytes]:
    """This run's own, and then that of any other run whose results it may keep."""
    without_room = fingerprint(settings, (*MAY_CHANGE, *OF_ROOM))
    with_room = fingerprint(settings, MAY_CHANGE)  # results of format 1 always have this one
    overflows = (settings.overflow, *(entry.own.get("overflow") for entry in settings.models))
    return [with_room, without_room] if "truncate" in overflows else [without_room, with_room]


def fingerprint(settings: Settings, left_out: tuple[str, ...]) -> bytes:
    """Settings at their defaults are left out too, so a release that adds one can resume an older run."""

    def counted(values: dict[str, Any]) -> dict[str, Any]:
        return {name: value for name, value in values.items() if name not in left_out}

    defaults = asdict(Settings())
    given = {name: value for name, value in asdict(settings).items() if value != defaults[name]}
    given["models"] = [counted(entry.own) for entry in settings.models]
    return msgspec.json.encode(counted(given), order="sorted")
