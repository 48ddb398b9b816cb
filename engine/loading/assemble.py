"""Loads the model that the options name, and builds the engine's loop around it."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from engine.audio import Codes
from engine.backends.runner import Runner
from engine.cache.block_files import BlockFiles
from engine.cache.blocks import BlockPool, BlockStore
from engine.cache.disk_tier import DiskTier
from engine.cache.manager import CacheManager
from engine.core.executor import Executor
from engine.core.loop import Loop
from engine.core.scheduler import Scheduler
from engine.core.serial_scheduler import SerialScheduler
from engine.errors import LoadError
from engine.loading.backend import load_backend
from engine.loading.end_tokens import find_endings
from engine.loading.formats.detect import open_checkpoint
from engine.loading.hub import locate, locate_tokenizer
from engine.loading.placement import MIB, choose_device, size_cache
from engine.loading.tokenizers.files import read_vocabulary
from engine.model import Model
from engine.options import EngineOptions


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    runner: Runner
    blocks: int  # the size of the KV cache
    store: BlockStore | None  # the cache's memory, if the runner's is paged
    files: BlockFiles | None  # the cache's disk tier


def load_model(options: EngineOptions) -> LoadedModel:
    # The settings are checked first, so that a mistake in them is reported before a download.
    device = choose_device(options)
    codes = Codes.of(options)

    checkpoint = open_checkpoint(locate(options.model), options)
    if options.tokenizer:
        vocabulary = read_vocabulary(locate_tokenizer(options.tokenizer))
    else:
        vocabulary = checkpoint.vocabulary()
    tokenizer = vocabulary.tokenizer
    conventions = vocabulary.conventions.over(checkpoint.conventions)
    endings = find_endings(options, tokenizer, conventions, checkpoint.bos_ends_reply)

    backend = load_backend(checkpoint.network(), options)
    if tokenizer.size > backend.vocab_size:
        raise LoadError(
            f"The tokenizer has {tokenizer.size} tokens, but the model only {backend.vocab_size}. "
            "Name the one that it was trained with in --tokenizer."
        )
    if codes:
        codes.check_within(backend.vocab_size)

    notices = [*backend.notices, *vocabulary.notices]
    blocks, context = size_cache(options, backend.window, backend.runner.block_bytes, device)
    if context < (options.context or backend.window):
        notices.append(
            f"The context is lowered from {backend.window} to {context} tokens; --cache-mb raises it."
        )
    files = None
    if options.cache_dir and backend.identity:
        files = BlockFiles(Path(options.cache_dir).expanduser(), options.cache_dir_mb * MIB, backend.identity)
    elif options.cache_dir:
        notices.append("--cache-dir has no effect on this path.")

    model = Model(
        name=model_name(options.model),
        parameters=backend.parameters,
        context=context,
        tokenizer=tokenizer,
        end_tokens=endings.tokens,
        codes=codes,
        sampling=replace(checkpoint.sampling, stop=endings.stops),
        chat_template=conventions.chat_template,
        tool_template=conventions.tool_template,
        named_tokens=conventions.named_tokens,
        precision=backend.precision,
        runs_on=backend.runs_on,
        notices=tuple(notices),
    )
    return LoadedModel(model, backend.runner, blocks, backend.runner.allocate_cache(blocks), files)


def build_loop(loaded: LoadedModel, options: EngineOptions) -> Loop:
    pool = BlockPool(loaded.blocks, caches_prefixes=loaded.store is not None)
    disk = DiskTier(loaded.files, pool, loaded.store) if loaded.files and loaded.store else None
    cache = CacheManager(pool, disk, on_free=loaded.runner.release)
    scheduler = Scheduler(cache, options.max_batch)
    if loaded.runner.serial:
        scheduler = SerialScheduler(cache, options.max_batch, *loaded.runner.serial)
    return Loop(loaded.model, Executor(loaded.model, loaded.runner), scheduler, options.draft_tokens)


def model_name(given: str) -> str:
    """A hub id as it is, or the last part of a path."""
    path = Path(given).expanduser()
    if not path.exists():
        return given
    return path.resolve().name if path.name in ("", "..") else path.name
