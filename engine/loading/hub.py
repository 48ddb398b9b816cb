"""Finds a model's files: on disk, in the hub's cache, or else on the hub."""

from pathlib import Path

from engine.errors import LoadError
from engine.loading.files import weight_files

WANTED = ["*.json", "*.jinja", "model*.safetensors", "tokenizer.model"]


def locate(name: str) -> Path:
    path = Path(name).expanduser()
    if path.exists():
        return path
    if name.startswith((".", "/", "~")) or name.count("/") > 1:
        raise LoadError(f"There is no file or folder {name}.")
    return cached(name) or download(name)


def cached(name: str) -> Path | None:
    """A whole earlier download, which needs no network."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "config.json")
    except ValueError:
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    needed = [*weight_files(folder), folder / "tokenizer.json", folder / "tokenizer_config.json"]
    return folder if all(path.exists() for path in needed) else None


def download(name: str) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, allow_patterns=WANTED, ignore_patterns=["*/*"]))
    except errors.GatedRepoError:
        raise LoadError(f"{name} is gated. Accept its licence on the hub, and set HF_TOKEN.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise LoadError(f"{name} is neither a path nor a model on the hub. Check its spelling.") from None
    except Exception as error:  # the hub's client raises its transport's errors as they come
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise LoadError(
            f"{name} is not a path, and the hub did not provide it ({cause}). Check the name and network."
        ) from None
