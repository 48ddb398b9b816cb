"""Loads the model that the options name, and builds the engine's loop around it."""

from dataclasses import dataclass
from pathlib import Path

from msgspec.structs import replace

from engine.audio import Codes
from engine.backends.runner import Runner
from engine.core.executor import Executor
from engine.core.loop import Loop
from engine.core.scheduler import Scheduler
from engine.core.serial_scheduler import SerialScheduler
from engine.loading.backend_choice import load_backend
from engine.loading.cache import CacheMemory, allocate_cache, build_manager
from engine.loading.end_tokens import find_endings
from engine.loading.formats.detect import open_checkpoint
from engine.loading.hub import locate_model, locate_tokenizer
from engine.loading.placement import choose_device
from engine.loading.tokenizers.files import read_vocabulary
from engine.loading.tokenizers.fit import fit_to_embedding
from engine.model import Model
from engine.options import EngineOptions


@dataclass(frozen=True)
class LoadedModel:
    model: Model
    runner: Runner
    cache: CacheMemory


def load_model(options: EngineOptions) -> LoadedModel:
    # The settings are checked first, so that a mistake in them is reported before a download.
    choose_device(options)
    codes = Codes.of(options)

    located = locate_model(options.model, options.revision)
    checkpoint = open_checkpoint(located.path, options)
    if options.tokenizer:
        vocabulary = read_vocabulary(locate_tokenizer(options.tokenizer))
    else:
        vocabulary = checkpoint.vocabulary()

    backend = load_backend(checkpoint.network(), options)
    vocabulary = fit_to_embedding(vocabulary, backend.vocab_size)
    tokenizer = vocabulary.tokenizer
    conventions = vocabulary.conventions.over(checkpoint.conventions)
    endings = find_endings(options, tokenizer, conventions, checkpoint.bos_ends_reply)
    if codes:
        codes.check_within(backend.vocab_size)

    cache = allocate_cache(backend, options)
    model = Model(
        name=model_name(options.model),
        parameters=backend.parameters,
        context=cache.context,
        tokenizer=tokenizer,
        end_tokens=endings.tokens,
        codes=codes,
        sampling=replace(checkpoint.sampling, stop=endings.stops),
        chat_template=conventions.chat_template,
        tool_template=conventions.tool_template,
        named_tokens=conventions.named_tokens,
        precision=backend.precision,
        runs_on=backend.runs_on,
        notices=(*located.notices, *backend.notices, *vocabulary.notices, *cache.notices),
    )
    return LoadedModel(model, backend.runner, cache)


def build_loop(loaded: LoadedModel, options: EngineOptions) -> Loop:
    cache = build_manager(loaded.cache, loaded.runner, loaded.model.end_tokens)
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
