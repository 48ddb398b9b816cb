"""What the names of GGUF files say: their quantisation, and which files are parts of one model."""

import re
from collections.abc import Iterable
from pathlib import PurePosixPath

from engine.errors import LoadError

PART = re.compile(r"-\d{5}-of-(?!0{5})(\d{5})\.gguf$")
# Vision towers, importance matrices and draft heads are published beside the models.
NOT_A_MODEL = re.compile(r"mmproj|^mtp-|(^|\.)imatrix(_\w+)?\.gguf$", re.IGNORECASE)
# Without a tag, accuracy comes first. Q8_0 leads, since the CPU's kernels round anything wider to 8 bits.
PREFERRED = ("Q8_0", "BF16", "F16", "FP16", "F32", "Q6_K", "Q5_K_M", "Q5_0", "Q4_K_M", "Q4_0")


def parts_of(name: str) -> list[str]:
    """The names of all the parts, given any one. A file that is not split is its own only part."""
    if not (part := PART.search(name)):
        return [name]
    count = int(part[1])
    return [f"{name[: part.start()]}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def stem_of(name: str) -> str:
    return PART.sub("", name).removesuffix(".gguf")


def gguf_models(names: Iterable[str]) -> list[str]:
    """One name for each model among these files: its only file, or else its first part."""
    models: dict[str, str] = {}
    for name in sorted(names, key=lambda name: (bool(PART.search(name)), name)):
        if name.endswith(".gguf") and not NOT_A_MODEL.search(PurePosixPath(name).name):
            models.setdefault(stem_of(name), parts_of(name)[0])
    return sorted(models.values())


def choose_gguf(repo: str, names: Iterable[str], tag: str) -> str:
    """`tag` is a quantisation or a file's name. If it is empty, the best file is chosen."""
    models = gguf_models(names)
    if not models:
        raise LoadError(f"{repo} has no GGUF files. Leave out :{tag}.")
    if tag:
        matches = matching(models, tag)
    else:
        matches = next(filter(None, (matching(models, each) for each in PREFERRED)), models)
    if len(matches) == 1:
        return matches[0]
    choices = ", ".join(map(stem_of, matches or models))
    fault = "several GGUF files that fit" if matches else f"no GGUF file for {tag}"
    raise LoadError(f"{repo} has {fault}. After {repo}: put one of these names, or its end: {choices}.")


def matching(models: list[str], tag: str) -> list[str]:
    wanted = re.escape(stem_of(tag))
    # From the closest match to the loosest. Q4_K is not Q4_K_M, and UD-Q4_K_M only stands in for Q4_K_M.
    for pattern in (rf"^{wanted}$", rf"(^|(?<!ud)[-._/]){wanted}$", rf"(^|[-._/]){wanted}($|[-./])"):
        if matches := [name for name in models if re.search(pattern, stem_of(name), re.IGNORECASE)]:
            return matches
    return []
