"""Builds an engine from its options."""

from collections.abc import Iterable
from pathlib import Path

import torch
from msgspec.structs import replace

from engine.audio import Codes
from engine.cache.block_files import BlockFiles
from engine.core.engine import Engine
from engine.core.loop import Loop
from engine.errors import LoadError, UnknownCharacter
from engine.loading.checkpoint import Checkpoint, Network
from engine.loading.formats.detect import open_checkpoint
from engine.loading.hub import locate, locate_tokenizer
from engine.loading.machine import free_memory
from engine.loading.placement import CACHE_SHARE, MIB, choose_device, size_cache
from engine.loading.tokenizers.files import read_vocabulary
from engine.model import Model
from engine.options import EngineOptions
from engine.text.tokenizer import Tokenizer


def load_engine(options: EngineOptions) -> Engine:
    """Load the model, or raise a `LoadError`. The engine runs inside a `with` block."""
    device, codes = choose_device(options), Codes.of(options)
    checkpoint = open_checkpoint(locate(options.model), options)
    vocabulary = (
        read_vocabulary(locate_tokenizer(options.tokenizer)) if options.tokenizer else checkpoint.vocabulary()
    )
    tokenizer, conventions = vocabulary.tokenizer, vocabulary.conventions.over(checkpoint.conventions)
    ends, stops = tokens_or_stops(options.end_token, tokenizer)
    ends |= (
        conventions.end_tokens
        | tokens_or_stops([conventions.named_tokens.get("eos_token", "")], tokenizer)[0]
    )

    if checkpoint.start_is_end:
        ends.update(tokenizer.start)

    network = load_network(checkpoint)
    check_vocabulary(network.vocab_size, tokenizer, codes, options)
    spare_bytes = int(free_memory(device) * CACHE_SHARE[device.type])
    blocks, context = size_cache(options, network.window, network.runner.block_bytes, spare_bytes)
    network.runner.reserve(blocks)
    notices = [*network.notices, *vocabulary.notices]
    if context < (options.context or network.window):
        notices.append(
            f"The context is lowered from {network.window} to {context} tokens; --cache-mb raises it."
        )

    files = None
    if options.cache_dir and network.identity:
        files = BlockFiles(Path(options.cache_dir).expanduser(), options.cache_dir_mb * MIB, network.identity)
    elif options.cache_dir:
        notices.append("--cache-dir has no effect on this path.")

    model = Model(
        name=model_name(options.model),
        parameters=network.parameters,
        context=context,
        tokenizer=tokenizer,
        end_tokens=frozenset(ends),
        codes=codes,
        sampling=replace(checkpoint.sampling, stop=tuple(stops)),
        chat_template=conventions.chat_template,
        tool_template=conventions.tool_template,
        named_tokens=conventions.named_tokens,
        precision=network.precision,
        runs_on=network.runs_on,
        notices=tuple(notices),
    )
    return Engine(Loop(model, network.runner, blocks, options, files), options)


def load_network(checkpoint: Checkpoint) -> Network:
    try:
        return checkpoint.network()
    except (MemoryError, torch.OutOfMemoryError):
        raise LoadError(
            "Memory ran out while the model was loading. Free some, or serve a smaller model."
        ) from None


def check_vocabulary(size: int, tokenizer: Tokenizer, codes: Codes | None, options: EngineOptions) -> None:
    if tokenizer.size > size:
        raise LoadError(
            f"The tokenizer has {tokenizer.size} tokens, but the model only {size}. "
            "Name the one that it was trained with in --tokenizer."
        )
    if codes and codes.tokens.stop > size:
        raise LoadError(f"--code-tokens goes beyond the model's last token. End it at {size - 1} or before.")
    if beyond := [end for end in options.end_token if str(end).isdecimal() and int(end) >= tokenizer.size]:
        raise LoadError(
            f"--end-token {beyond[0]} is beyond the tokenizer's last token, {tokenizer.size - 1}."
        )


def tokens_or_stops(ends: Iterable[int | str], tokenizer: Tokenizer) -> tuple[set[int], list[str]]:
    """A marker that has no token of its own can only be caught in the text."""
    tokens, stops = set(), []
    for end in map(str, ends):
        try:
            ids = (
                [int(end)]
                if end.isdecimal()
                else [tokenizer.added[end]]
                if end in tokenizer.added
                else tokenizer.encode(end)
            )
        except UnknownCharacter:
            continue  # so the model cannot write it
        if len(ids) == 1:
            tokens.add(ids[0])
        else:
            stops.append(end)
    return tokens, stops


def model_name(given: str) -> str:
    path = Path(given).expanduser()
    return (path.name if path.name not in ("", "..") else path.resolve().name) if path.exists() else given
