"""Which of a repository's files are needed, and whether a cached snapshot has them."""

import re
from pathlib import Path
from typing import NamedTuple

from engine.errors import LoadError
from engine.loading.files.folder import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    INDEX_SUFFIX,
    WEIGHTS_NAMES,
    Located,
    shards_in,
    weight_files,
)
from engine.loading.hub.gguf_names import choose_gguf, gguf_models, parts_of
from engine.loading.hub.repository import Commit, Repository
from engine.loading.report import note

# How long the hub has to say what its newest commit is, with a cached copy at hand and without one.
BRIEF_SECONDS = 3.0
PATIENT_SECONDS = 20.0
TOKENIZER_NAMES = ("tokenizer.json", "tokenizer.model", "merges.txt", "vocab.txt")
# The folders of sentence-transformers' pooling and dense modules.
MODULE_FILE = re.compile(r"[0-9]+_\w+/(config\.json|model\.safetensors|pytorch_model\.bin)")


class ModelFiles(NamedTuple):
    repository: Repository
    tag: str  # names a GGUF file, if it is not empty
    only_adapter: bool = False

    def find_in(self, snapshot: Path) -> Path | None:
        if self.only_adapter:
            return snapshot if has_adapter(snapshot) else None
        needed = [snapshot / "config.json", *weight_files(snapshot)]
        if not self.tag and (all(path.exists() for path in needed) or has_adapter(snapshot)):
            return snapshot
        names = {path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*.gguf") if path.exists()}
        whole = [name for name in names if names.issuperset(parts_of(name))]
        try:
            return snapshot / choose_gguf(self.repository.name, whole, self.tag)
        except LoadError:
            return None

    def is_final(self, cached: Path) -> bool:
        """Whether the same commit on the hub can add nothing: no tokenizer, and no better GGUF file."""
        return bool(self.tag) or has_tokenizer(cached)

    def fetch(self, commit: Commit) -> Path:
        repository = self.repository
        snapshot = repository.snapshot(commit.sha)
        candidates = [name + suffix for name in WEIGHTS_NAMES for suffix in ("", INDEX_SUFFIX)]
        weights = next((name for name in candidates if name in commit.files), None)
        has_whole_model = weights is not None and "config.json" in commit.files
        adapter = next((name for name in ADAPTER_WEIGHTS if name in commit.files), None)
        if (
            adapter
            and ADAPTER_CONFIG in commit.files
            and not self.tag
            and (self.only_adapter or not has_whole_model)
        ):
            repository.download(commit, [*small_files(commit), adapter])
            return snapshot
        if self.only_adapter:
            raise LoadError(
                f"{repository.name} is not a PEFT adapter. To serve it as a model, name it without --adapter."
            )
        if weights and has_whole_model and not self.tag:
            # The weights come last, so that a snapshot that has them has everything.
            repository.download(commit, small_files(commit))
            shards = shards_in(snapshot / weights) if weights.endswith(INDEX_SUFFIX) else [snapshot / weights]
            repository.download(commit, [shard.relative_to(snapshot).as_posix() for shard in shards])
            return snapshot
        if not self.tag and not gguf_models(commit.files):
            lacking = "config.json" if weights else " or ".join(WEIGHTS_NAMES)
            raise LoadError(f"{repository.name} has no {lacking}, and no GGUF file.")
        chosen = choose_gguf(repository.name, commit.files, self.tag)
        repository.download(commit, parts_of(chosen))
        return snapshot / chosen


class TokenizerFiles(NamedTuple):
    repository: Repository

    def find_in(self, snapshot: Path) -> Path | None:
        return snapshot if has_tokenizer(snapshot) else None

    def is_final(self, cached: Path) -> bool:
        return True

    def fetch(self, commit: Commit) -> Path:
        if not any(name in commit.files for name in TOKENIZER_NAMES):
            raise LoadError(f"{self.repository.name} has none of {', '.join(TOKENIZER_NAMES)}.")
        self.repository.download(commit, small_files(commit))
        return self.repository.snapshot(commit.sha)


def has_adapter(snapshot: Path) -> bool:
    return (snapshot / ADAPTER_CONFIG).exists() and any(
        (snapshot / name).exists() for name in ADAPTER_WEIGHTS
    )


def has_tokenizer(snapshot: Path) -> bool:
    return any((snapshot / name).exists() for name in TOKENIZER_NAMES)


def small_files(commit: Commit) -> list[str]:
    """The configs, the templates and any modules, and last the file by which `has_tokenizer` goes."""
    configs = [name for name in commit.files if name.endswith(".json") and "/" not in name]
    templates = [name for name in commit.files if name.endswith(".jinja")]
    modules = list(filter(MODULE_FILE.fullmatch, commit.files))
    tokenizers = [name for name in TOKENIZER_NAMES if name in commit.files]
    return [name for name in (*configs, *templates, *modules) if name not in tokenizers] + tokenizers[:1]


class CachedCopy(NamedTuple):
    sha: str
    path: Path


def cached_copy(wanted: ModelFiles | TokenizerFiles) -> CachedCopy | None:
    for snapshot in wanted.repository.cached_snapshots():
        if path := wanted.find_in(snapshot):
            return CachedCopy(snapshot.name, path)
    return None


def newest_copy(wanted: ModelFiles | TokenizerFiles) -> Located:
    """The hub's newest commit, or else a whole cached copy with a notice."""
    repository = wanted.repository
    cached = cached_copy(wanted)
    if cached and repository.is_pinned and wanted.is_final(cached.path):
        return Located(cached.path, revision=cached.sha)
    try:
        commit = repository.ask(BRIEF_SECONDS if cached else PATIENT_SECONDS)
        path = wanted.fetch(commit)
    except LoadError as error:
        if not cached:
            raise
        note(f"The cached copy (commit {cached.sha[:7]}) may be outdated. {error}")
        return located(cached.path, cached.sha)

    repository.move_ref(commit)
    if cached and cached.sha != commit.sha:
        note(f"{repository.name} was updated from commit {cached.sha[:7]} to {commit.sha[:7]}.")
    return located(path, commit.sha)


def located(path: Path, sha: str) -> Located:
    if path.is_file():
        note(f"The repository's file is {path.name}.")
    return Located(path, sha)
