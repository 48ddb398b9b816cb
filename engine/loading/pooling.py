"""Loads an embedder or a reranker."""

import dataclasses

from msgspec.structs import replace

from engine.core.sharing import MemoryAccount
from engine.errors import LoadError
from engine.loading.checkpoint import BuiltInNetwork, Checkpoint, Pooling, PoolingTrial, Vocabulary
from engine.loading.files.versions import Origin
from engine.loading.runners.build import load_backend
from engine.loading.runners.calibration import hidden_states, sample_inputs
from engine.loading.runners.kv_cache import allocate_cache
from engine.loading.runners.loop import LoadedModel
from engine.loading.runners.plan import choose_device
from engine.loading.sources import ModelSource
from engine.loading.tokenizers.fit import fit_to_embedding
from engine.model import Model
from engine.options import EngineOptions
from engine.text.framing import Framing
from engine.text.json_tokenizer import JsonTokenizer

FOR_GENERATING = ("adapter", "draft_model", "model_class", "model_config", "code_tokens", "end_token")


def load_pooling_model(
    source: ModelSource,
    checkpoint: Checkpoint,
    vocabulary: Vocabulary,
    options: EngineOptions,
    account: MemoryAccount,
) -> LoadedModel:
    assert checkpoint.pooling
    check_suits(source, checkpoint, vocabulary, options)
    # CUDA graphs and the disk cache serve decoding, which this model never does.
    options = replace(options, gpu_kernels="torch", cache_dir=None)
    pooling, network = checkpoint.pooling(), checkpoint.network()
    if isinstance(network, BuiltInNetwork):
        shape = network.weights.architecture
        framing = framing_for(pooling, fit_to_embedding(vocabulary, shape.vocab_size), shape.window)
        trial = PoolingTrial(sample_inputs(framing, checkpoint.task == "rerank"), pooling.pooler)
        origin = Origin.of(checkpoint.files, details=f"{trial.inputs} {pooling.pooler.modes}")
        network = dataclasses.replace(network, origin=origin, trial=trial)
    backend = load_backend(network, options, account)
    vocabulary = fit_to_embedding(vocabulary, backend.vocab_size)

    try:
        trial_input = framing_for(pooling, vocabulary, backend.window).single("a", backend.window)
        dimensions = len(pooling.pooler(hidden_states(backend.runner, trial_input)))
    except Exception as error:
        raise LoadError(f"The model fails on a first input: {' '.join(str(error).split())[:300]}") from None
    if not options.context:
        backend = dataclasses.replace(
            backend, window=min(backend.window, pooling.max_tokens or backend.window)
        )
    # An input's KV is dropped as soon as it is pooled, so room for one long input is enough.
    cache = allocate_cache(backend, replace(options, max_batch=1), account)

    model = Model(
        name=source.name,
        task=checkpoint.task,
        parameters=backend.parameters,
        context=cache.context,
        tokenizer=vocabulary.tokenizer,
        framing=framing_for(pooling, vocabulary, cache.context),
        dimensions=dimensions,
        precision=backend.precision,
        runs_on=backend.runs_on,
        device=choose_device(options).type,
        notices=(*source.notices, *checkpoint.notices, *backend.notices, *vocabulary.notices, *cache.notices),
        step=checkpoint.step,
        files=checkpoint.files,
        revision=source.revision,
    )
    without_prefix_cache = dataclasses.replace(cache, stores=None)
    return LoadedModel((model,), backend.runner, without_prefix_cache, pooler=pooling.pooler)


def check_suits(
    source: ModelSource, checkpoint: Checkpoint, vocabulary: Vocabulary, options: EngineOptions
) -> None:
    kind = "a reranker" if checkpoint.task == "rerank" else "an embedder"
    if source.adapter:
        raise LoadError(f"The adapter's base is {kind}. Merge the two, and serve the merged model.")
    for name in FOR_GENERATING:
        if getattr(options, name):
            raise LoadError(f"{source.name} is {kind}, which takes no --{name.replace('_', '-')}.")
    # A bare SentencePiece file names no markers, and XLM-RoBERTa's even numbers its pieces differently.
    if not isinstance(vocabulary.tokenizer, JsonTokenizer):
        raise LoadError(f"{source.name} is {kind}, and needs its tokenizer.json. Save the tokenizer again.")


def framing_for(pooling: Pooling, vocabulary: Vocabulary, context: int) -> Framing:
    return Framing(vocabulary.tokenizer, context, pooling.prompt, pooling.lowercases, pooling.has_segments)
