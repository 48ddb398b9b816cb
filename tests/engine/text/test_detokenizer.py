import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Logprob
from engine.text.detokenizer import Detokenizer
from engine.text.json_tokenizer import JsonTokenizer
from tests.support.models import VOCABULARY, byte_level_tokenizer, metaspace_tokenizer

BYTE_LEVEL, METASPACE = byte_level_tokenizer(), metaspace_tokenizer()


def detokenize(inner, tokens, *options):
    detokenizer = Detokenizer(JsonTokenizer(inner), *options)
    released = [detokenizer.push(token, Logprob(token, 0, [])) for token in tokens if not detokenizer.stopped]
    released.append(detokenizer.finish())
    return [text for text, _ in released], [each.token for _, logprobs in released for each in logprobs]


@given(st.lists(st.integers(0, VOCABULARY - 1)))
def test_any_tokens_decode_as_the_library_does_with_a_logprob_each(tokens):
    pieces, with_logprobs = detokenize(BYTE_LEVEL, tokens)
    assert "".join(pieces) == BYTE_LEVEL.decode(tokens)
    assert with_logprobs == [token for token in tokens if token > 2]


@pytest.mark.parametrize("inner", [BYTE_LEVEL, METASPACE])
@given(text=st.text("the é🦊中\n"))
def test_characters_arrive_whole(inner, text):
    tokens = inner.encode(text).ids
    pieces, _ = detokenize(inner, tokens, (), inner is METASPACE)
    assert "".join(pieces) == inner.decode(tokens)
    assert "\ufffd" not in "".join(pieces)


def test_a_first_space_can_be_dropped_as_padding():
    tokens = METASPACE.encode("the").ids
    assert "".join(detokenize(METASPACE, tokens)[0]) == " the"
    assert "".join(detokenize(METASPACE, tokens, (), True)[0]) == "the"


def test_the_tokens_of_a_stop_have_no_logprobs():
    kept, stop = (BYTE_LEVEL.encode(text).ids for text in ("one", " 🦊 two"))
    pieces, with_logprobs = detokenize(BYTE_LEVEL, kept + stop, [" 🦊 t"])
    assert ("".join(pieces), with_logprobs) == ("one", kept)
