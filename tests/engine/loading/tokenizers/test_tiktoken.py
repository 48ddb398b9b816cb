"""A pickled `tiktoken.Encoding`, against tiktoken."""

import pickle
from pathlib import Path

import pytest
import tiktoken
from hypothesis import example, given
from hypothesis import strategies as st

from engine import LoadError
from engine.loading.tokenizers.files import read_vocabulary
from tests.support.models import PROSE
from tests.support.nanochat import PATTERN, SPECIAL, encoding, ids_of, save_tokenizer

BYTES = {bytes([byte]): byte for byte in range(256)}
# These lie on the edges of the pattern's classes.
PIECES = [*"the'SLſ 123\n\r\t.<|\x85\xa0\x1c\u2028é中😀²\0", "zqz", "<|bos|>", "<|user_end|>"]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return read_vocabulary(save_tokenizer(tmp_path_factory.mktemp("tokenizer"))).tokenizer


def read(folder, pickled):
    (folder / "tokenizer.pkl").write_bytes(pickled)
    return read_vocabulary(folder / "tokenizer.pkl")


def pickled_encoding(pattern=PATTERN, ranks=BYTES, special=None):
    return pickle.dumps(
        tiktoken.Encoding("x", pat_str=pattern, mergeable_ranks=ranks, special_tokens=special or {})
    )


@pytest.mark.slow
@given(st.text() | st.lists(st.sampled_from(PIECES)).map("".join))
@example(PROSE[:20_000])
@example("zqz\n123123 they'LL  \n\n  x")
def test_ids_are_tiktokens(tokenizer, text):
    assert tokenizer.encode_plain(text) == encoding().encode_ordinary(text)
    assert tokenizer.encode(text) == ids_of(text)


def test_every_token_is_spelt_alike(tokenizer):
    tokens = range(encoding().n_vocab)
    assert list(map(tokenizer.token_bytes, tokens)) == encoding().decode_tokens_bytes(tokens)
    assert (tokenizer.start, tokenizer.special) == (ids_of("<|bos|>"), set(ids_of("".join(SPECIAL))))


def test_another_encoding_gets_no_chat_format_and_keeps_its_gaps(tmp_path):
    vocabulary = read(tmp_path, pickled_encoding(special={"<|endoftext|>": 258}))
    assert vocabulary.conventions.chat_template is None
    assert (vocabulary.tokenizer.encode("a<|endoftext|>"), vocabulary.tokenizer.unused_token_ids) == (
        [97, 258],
        [256, 257],
    )


@pytest.mark.parametrize("is_nested", [False, True])
def test_no_code_is_run(tmp_path, is_nested):
    class Touches:
        def __reduce__(self):
            return Path.touch, (tmp_path / "touched",)

    with pytest.raises(LoadError, match="code is never run"):
        read(tmp_path, pickle.dumps([encoding(), Touches()] if is_nested else Touches()))
    assert not (tmp_path / "touched").exists()


@pytest.mark.parametrize(
    ("pickled", "message"),
    [
        (pickled_encoding()[:500], "truncated"),
        (pickled_encoding(ranks={b"a": 0}), "some bytes have no token"),
        (pickled_encoding(special={"<|bos|>": 5}), "same id"),
        (pickled_encoding(special={"<|bos|>": 2**31}), "special_tokens"),
        (pickled_encoding(pattern=r"\p{N}{1,3}+|."), "its pattern"),
    ],
    ids=["cut off", "no bytes", "same id", "huge id", "pattern"],
)
def test_what_cannot_be_read_exactly_is_refused(tmp_path, pickled, message):
    with pytest.raises(LoadError, match=f"tokenizer.pkl.*{message}"):
        read(tmp_path, pickled)
