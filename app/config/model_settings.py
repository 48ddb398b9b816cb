"""Which settings are the whole server's, which describe one model, and which all models share."""

from msgspec.structs import replace

from app.config.settings import ModelEntry, Settings

# A [models.NAME] table may hold any setting but these.
SERVER_WIDE = (
    "host", "port", "api_key", "cors_origin", "data_dir", "retention_days", "log_level", "log_format",
    "drain_seconds", "threads", "memory_mb", "cache_dir", "cache_dir_mb",
)  # fmt: skip
# Outside a table, these are the first model's alone.
OF_ONE_MODEL = (
    "adapter", "revision", "tokenizer", "model_class", "model_config", "end_token", "code_tokens",
    "codebooks", "codebook_offset", "draft_model", "served_name", "chat_template",
)  # fmt: skip
# Outside a table, these are meant for the models that generate, whose windows are much longer.
OF_GENERATORS = ("context", "cache_mb")


def first_model(settings: Settings) -> Settings:
    if not settings.models:
        return settings
    own = settings.models[0].own
    names = (*own.get("served_name", ()), *settings.served_name)
    return replace(settings, **own | {"served_name": names, "models": ()})


def further_model(settings: Settings, entry: ModelEntry, generates: bool = True) -> Settings:
    not_inherited = OF_ONE_MODEL if generates else (*OF_ONE_MODEL, *OF_GENERATORS)
    defaults = {name: getattr(Settings(), name) for name in not_inherited}
    return replace(settings, **defaults | entry.own, models=())
