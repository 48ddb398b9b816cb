"""Tells the runs that may share a file of results from those that may not."""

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


def fingerprint(settings: Settings) -> bytes:
    """Settings at their defaults are left out, so that a release which adds one can resume an older run."""
    defaults = asdict(Settings())
    given = {name: value for name, value in asdict(settings).items() if value != defaults[name]}
    given["models"] = [shaping_results(entry.own) for entry in settings.models]
    return msgspec.json.encode(shaping_results(given), order="sorted")


def shaping_results(settings: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in MAY_CHANGE}
