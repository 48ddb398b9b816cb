"""Sizes a model's KV cache, and builds it around the back end's memory."""

from dataclasses import dataclass
from pathlib import Path

from engine.backends.runner import Runner
from engine.cache.block_files import BlockFiles
from engine.cache.blocks import BlockPool, BlockStore
from engine.cache.disk_tier import DiskTier
from engine.cache.manager import CacheManager
from engine.loading.backend import Backend
from engine.loading.placement import MIB, choose_device, size_cache
from engine.options import EngineOptions


@dataclass(frozen=True)
class CacheMemory:
    blocks: int
    context: int  # the longest sequence that it allows
    store: BlockStore | None  # if the runner's cache is paged
    files: BlockFiles | None  # the disk tier
    notices: tuple[str, ...]


def allocate_cache(backend: Backend, options: EngineOptions) -> CacheMemory:
    notices = []
    blocks, context = size_cache(options, backend.window, backend.runner.block_bytes, choose_device(options))
    if context < (options.context or backend.window):
        notices.append(
            f"The context is lowered from {backend.window} to {context} tokens; --cache-mb raises it."
        )
    files = None
    if options.cache_dir and backend.identity:
        files = BlockFiles(Path(options.cache_dir).expanduser(), options.cache_dir_mb * MIB, backend.identity)
    elif options.cache_dir:
        notices.append("--cache-dir has no effect on this path.")
    return CacheMemory(blocks, context, backend.runner.allocate_cache(blocks), files, tuple(notices))


def build_manager(memory: CacheMemory, runner: Runner) -> CacheManager:
    pool = BlockPool(memory.blocks, caches_prefixes=memory.store is not None)
    disk = DiskTier(memory.files, pool, memory.store) if memory.files and memory.store else None
    return CacheManager(pool, disk, on_free=runner.release)
