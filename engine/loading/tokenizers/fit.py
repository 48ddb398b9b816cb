"""Checks a tokenizer against the network's embedding."""

from dataclasses import replace

from engine.errors import LoadError
from engine.loading.checkpoint import Vocabulary
from engine.models.weights import name_some


def fit_to_embedding(vocabulary: Vocabulary, rows: int) -> Vocabulary:
    """Added tokens that have no embedding become plain text, so that the network never meets them.

    An ordinary piece or a BOS that has none shows that the tokenizer is another model's.
    """
    whole = vocabulary.tokenizer
    if whole.size <= rows:
        return vocabulary
    fitted = whole.without_added_from(rows)
    if fitted.size > rows or any(token >= rows for token in fitted.start):
        raise LoadError(
            f"The tokenizer has {whole.size} tokens, but the model only {rows}. "
            "Name the one that it was trained with in --tokenizer."
        )
    dropped = [text for text, token in whole.added.items() if token >= rows]
    notice = f"The model has no embedding for the added token {name_some(dropped)}, which is read as text."
    return replace(vocabulary, tokenizer=fitted, notices=(*vocabulary.notices, notice))
