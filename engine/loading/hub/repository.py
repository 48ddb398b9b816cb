"""One revision of a repository on the hub, and its copies in the hub client's cache."""

import re
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import ModelInfo, constants, errors, hf_hub_download, model_info
from huggingface_hub.file_download import repo_folder_name
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from engine.errors import LoadError

COMMIT = re.compile(r"[0-9a-f]{40}")
# What to check when the hub, or a mirror of it, answers with a bare status.
SUSPECTS = {401: "HF_TOKEN", 403: "HF_TOKEN", 404: "--revision"}


class Commit(NamedTuple):
    sha: str
    files: list[str]


class Repository:
    def __init__(self, name: str, revision: str | None) -> None:
        self.name = name
        self.revision = revision or "main"
        self.is_pinned = bool(COMMIT.fullmatch(self.revision))
        with self._explaining_errors():
            validate_repo_id(name)
        if any(part in ("", ".", "..") for part in self.revision.split("/")):
            raise LoadError(f"--revision {self.revision} is not a branch, a tag or a commit.")
        self._cache = Path(constants.HF_HUB_CACHE) / repo_folder_name(repo_id=name, repo_type="model")
        self._ref = self._cache / "refs" / self.revision
        self._downloaded: list[str] = []

    def snapshot(self, sha: str) -> Path:
        return self._cache / "snapshots" / sha

    def cached_snapshots(self) -> list[Path]:
        """The revision's own snapshot, and then earlier ones, newest first. Any of them may lack files.

        Other programs share the cache, and they move a branch before its files have arrived.
        """
        if self.is_pinned:
            return [self.snapshot(self.revision)]
        if not (sha := read_ref(self._ref)):
            return []
        named = {read_ref(ref) for ref in self._cache.glob("refs/**/*")}
        unnamed = [folder for folder in self._cache.glob("snapshots/*") if folder.name not in named]
        return [self.snapshot(sha), *sorted(unnamed, key=lambda folder: -folder.stat().st_mtime)]

    def ask(self, seconds: float) -> Commit:
        """The client's timeout covers neither a name lookup nor a trickle of bytes, so it gets a thread."""
        answer: Future[ModelInfo] = Future()

        def request() -> None:
            try:
                answer.set_result(model_info(self.name, revision=self.revision, timeout=2 * seconds))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=request, name="hub", daemon=True).start()
        with self._explaining_errors():
            try:
                info = answer.result(seconds)
            except TimeoutError:
                raise TimeoutError(f"no answer in {seconds:g} seconds") from None
            if not info.sha or not COMMIT.fullmatch(info.sha):
                raise ValueError("its answer names no commit")
        return Commit(info.sha, [sibling.rfilename for sibling in info.siblings or []])

    def download(self, commit: Commit, files: list[str]) -> None:
        """Files are asked for by commit. So they belong together, and the cached branch does not move yet."""
        with self._explaining_errors():
            for file in files:
                hf_hub_download(self.name, file, revision=commit.sha)
                self._downloaded.append(file)

    def move_ref(self, commit: Commit) -> None:
        """Move the cached branch or tag to a commit whose files have all arrived.

        The client does that when it is asked for a file by the branch's name, even one that it has.
        """
        if self.is_pinned or read_ref(self._ref) == commit.sha:
            return
        # The copy can be served even if the hub has stopped answering.
        with suppress(LoadError), self._explaining_errors():
            hf_hub_download(self.name, self._downloaded[0], revision=self.revision)

    @contextmanager
    def _explaining_errors(self) -> Iterator[None]:
        name = self.name
        try:
            yield
        except errors.GatedRepoError:
            raise LoadError(f"{name} is gated. Accept its licence on the hub, and set HF_TOKEN.") from None
        except errors.RevisionNotFoundError:
            raise LoadError(f"{name} has no branch, tag or commit {self.revision}.") from None
        except (errors.RepositoryNotFoundError, errors.HFValidationError):
            raise LoadError(
                f"{name} is neither a path nor a model on the hub. Check its spelling. "
                "If it is private, set HF_TOKEN to a token that may read it."
            ) from None
        except errors.OfflineModeIsEnabled:
            raise LoadError(f"The hub was not asked for {name}, because HF_HUB_OFFLINE is set.") from None
        except Exception as error:  # the hub's client raises its transport's errors as they come
            cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
            cause = cause.removesuffix(": None")
            status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else 0
            check = SUSPECTS.get(status, "the network")
            raise LoadError(
                f"The hub did not provide {name} ({cause}). Check its name and {check}."
            ) from None


def read_ref(ref: Path) -> str | None:
    try:
        sha = ref.read_text().strip()
    except (OSError, ValueError):
        return None
    return sha if COMMIT.fullmatch(sha) else None
