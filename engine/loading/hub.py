"""Finds a model's files: on disk, in the hub's cache, or else on the hub."""

from pathlib import Path

from engine.errors import LoadError
from engine.loading.files import weight_files

TOKENIZER_FILES = ["*.json", "*.jinja", "tokenizer.model"]
MODEL_FILES = [*TOKENIZER_FILES, "model*.safetensors"]
FILE_SUFFIXES = (".pt", ".pth", ".ckpt", ".gguf", ".safetensors", ".json", ".model", ".pkl")


def locate(name: str) -> Path:
    return on_disk(name) or cached(name, with_weights=True) or download_model(name)


def locate_tokenizer(name: str) -> Path:
    name = "openai-community/gpt2" if name == "gpt2" and not Path(name).exists() else name
    return on_disk(name) or cached(name, with_weights=False) or download(name, TOKENIZER_FILES)


def on_disk(name: str) -> Path | None:
    path = Path(name).expanduser()
    if path.exists():
        return path
    if name.startswith((".", "/", "~")) or name.count("/") > 1 or name.endswith(FILE_SUFFIXES):
        raise LoadError(f"There is no file or folder {name}.")
    return None


def cached(name: str, with_weights: bool) -> Path | None:
    """A whole earlier download, which needs no network."""
    from huggingface_hub import try_to_load_from_cache

    try:
        config = try_to_load_from_cache(name, "tokenizer_config.json")
    except ValueError:
        return None
    if not isinstance(config, str):
        return None
    folder = Path(config).parent
    needed = [folder / "config.json", *weight_files(folder)] if with_weights else []
    has_tokenizer = (folder / "tokenizer.json").exists() or (folder / "tokenizer.model").exists()
    return folder if has_tokenizer and all(path.exists() for path in needed) else None


def download_model(name: str) -> Path:
    folder = download(name, MODEL_FILES)
    if not (folder / "config.json").exists():
        raise LoadError(f"{name} has no config.json. If it holds GGUF files, download one and give its path.")
    return folder if weight_files(folder)[0].exists() else download(name, ["pytorch_model*.bin"])


def download(name: str, patterns: list[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(
            snapshot_download(
                name, allow_patterns=patterns, ignore_patterns=["*/*.json", "*/*.safetensors", "*/*.bin"]
            )
        )
    except errors.GatedRepoError:
        raise LoadError(f"{name} is gated. Accept its licence on the hub, and set HF_TOKEN.") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise LoadError(f"{name} is neither a path nor a model on the hub. Check its spelling.") from None
    except Exception as error:  # the hub's client raises its transport's errors as they come
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".").removesuffix(": None")
        raise LoadError(
            f"{name} is not a path, and the hub did not provide it ({cause}). Check the name and network."
        ) from None
