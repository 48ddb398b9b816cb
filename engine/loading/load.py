"""Loads the models that the options name."""

import dataclasses
import functools
from collections.abc import Sequence

from msgspec.structs import replace

from engine.audio import Codes
from engine.core.sharing import MemoryAccount
from engine.loading.adapters.adapter import Adapter, Vocabularies, read_adapter
from engine.loading.adapters.apply import merge_into_module, merged_network, side_by_side
from engine.loading.checkpoint import BuiltInNetwork, Checkpoint, StoredNetwork, Vocabulary
from engine.loading.files.versions import Origin
from engine.loading.formats.model_config import given_config
from engine.loading.hub.locate import locate_tokenizer
from engine.loading.pin import CheckpointPin
from engine.loading.pooling import load_pooling_model
from engine.loading.runners.build import load_backend
from engine.loading.runners.draft import check_can_draft, check_can_verify, draft_options
from engine.loading.runners.kv_cache import allocate_cache
from engine.loading.runners.loop import LoadedModel
from engine.loading.runners.paged import Backend
from engine.loading.runners.plan import choose_device
from engine.loading.runners.triton_backend import uses_triton
from engine.loading.sources import model_name, open_sources
from engine.loading.tokenizers.files import read_vocabulary
from engine.loading.tokenizers.fit import find_endings, fit_to_embedding
from engine.model import Model
from engine.options import EngineOptions


def load_model(
    options: EngineOptions,
    account: MemoryAccount | None = None,
    pin: CheckpointPin | None = None,
    tests_assumptions: bool = True,
) -> LoadedModel:
    account = account or MemoryAccount()
    # The settings are checked first, so that a mistake in them is reported before a download.
    device = choose_device(options)
    uses_triton(options)
    codes = Codes.of(options)
    drafting = draft_options(options)
    # It goes first, since it is quick to load, and so that the served model's cache is sized by what is left.
    # What it assumes changes no reply, and no setting could correct it.
    draft = load_model(drafting, account, tests_assumptions=False) if drafting else None

    base, sources, base_checkpoint = pin.open(options) if pin else open_sources(options)
    if base_checkpoint.pooling:
        [vocabulary] = read_vocabularies([base_checkpoint], options)
        return load_pooling_model(sources[0], base_checkpoint, vocabulary, options, account)
    adapters = [read_adapter(each.name, each.adapter) if each.adapter else None for each in sources]
    checkpoints = checkpoints_of(adapters, base_checkpoint)
    vocabularies = read_vocabularies(checkpoints, options)
    network = with_origin(base_checkpoint, adapters, options)
    if tests_assumptions and isinstance(network, BuiltInNetwork):
        network = dataclasses.replace(network, sample_tokenizer=vocabularies[0].tokenizer)
    backend, vocab_sizes = load_weights(network, adapters, options, account)
    if codes:
        codes.check_within(min(vocab_sizes))
    cache = allocate_cache(backend, options, account)

    def describe(index: int) -> Model:
        source, adapter, checkpoint = sources[index], adapters[index], checkpoints[index]
        vocabulary = fit_to_embedding(vocabularies[index], vocab_sizes[index])
        conventions = vocabulary.conventions.over(checkpoint.conventions)
        endings = find_endings(options, vocabulary.tokenizer, conventions, checkpoint.bos_ends_reply)
        notices = (*source.notices, *vocabulary.notices)
        if index == 0:
            notices = (*source.notices, *base_checkpoint.notices, *backend.notices)
            notices += (*vocabulary.notices, *cache.notices)
            if draft:
                notices += (f"{draft.model.name} drafts for it, at {draft.model.precision}.",)
        return Model(
            name=source.name,
            parameters=backend.parameters,
            context=cache.context,
            tokenizer=vocabulary.tokenizer,
            end_tokens=endings.tokens,
            codes=codes,
            sampling=replace(checkpoint.sampling, stop=endings.stops),
            chat_template=conventions.chat_template,
            tool_template=conventions.tool_template,
            named_tokens=conventions.named_tokens,
            precision=backend.precision,
            runs_on=backend.runs_on,
            device=device.type,
            notices=notices,
            step=checkpoint.step,
            files=checkpoint.files,
            revision=source.revision,
            base=model_name(base.name) if adapter else None,
            adapter_digest=adapter.digest if adapter else "",
        )

    models = tuple(map(describe, range(len(sources))))
    if draft:
        check_can_verify(models[0], backend.runner)
        check_can_draft(draft.model, draft.runner, models[0])
    return LoadedModel(models, backend.runner, cache, draft)


def checkpoints_of(adapters: Sequence[Adapter | None], base: Checkpoint) -> list[Checkpoint]:
    """Models with the same tokenizer share one copy of it."""
    base = dataclasses.replace(base, vocabulary=functools.cache(base.vocabulary))
    vocabularies = Vocabularies()
    return [adapter.over(base, vocabularies) if adapter else base for adapter in adapters]


def read_vocabularies(checkpoints: Sequence[Checkpoint], options: EngineOptions) -> list[Vocabulary]:
    if options.tokenizer:
        return [read_vocabulary(locate_tokenizer(options.tokenizer))] * len(checkpoints)
    return [checkpoint.vocabulary() for checkpoint in checkpoints]


def with_origin(
    checkpoint: Checkpoint, adapters: Sequence[Adapter | None], options: EngineOptions
) -> StoredNetwork:
    # The files are opened first. If one is saved again after that, reading it fails, so no versions mix.
    network = checkpoint.network()
    digests = [adapter and adapter.digest for adapter in adapters]
    origin = Origin.of(checkpoint.files, details=f"{digests} {given_config(options)}")
    return dataclasses.replace(network, origin=origin) if isinstance(network, BuiltInNetwork) else network


def load_weights(
    network: StoredNetwork, adapters: Sequence[Adapter | None], options: EngineOptions, account: MemoryAccount
) -> tuple[Backend, list[int]]:
    """Returns the back end, and the size of each model's embedding. An adapter that is alone is merged."""
    if len(adapters) > 1:
        adapted = side_by_side(network, adapters)
        backend = load_backend(network, options, account)
        return backend, [
            each.merged.architecture.vocab_size if each else backend.vocab_size for each in adapted
        ]
    [adapter] = adapters
    if adapter:
        adapt = functools.partial(merge_into_module, adapter)
        backend = load_backend(merged_network(adapter, network), options, account, adapt)
    else:
        backend = load_backend(network, options, account)
    return backend, [backend.vocab_size]
