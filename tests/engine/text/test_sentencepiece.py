import pytest
from hypothesis import given
from hypothesis import strategies as st

from engine import Request
from engine.text.detokenizer import Detokenizer
from engine.text.sentencepiece_tokenizer import SentencePieceTokenizer
from tests.support.checkpoints import sentencepiece_processor

words = st.lists(st.sampled_from(["the", " ", "\n", "é", "🦊", "<|user|>", "<", "list"])).map("".join)


@pytest.fixture(scope="module", params=[True, False], ids=["padded", "unpadded"])
def pair(request):
    theirs = sentencepiece_processor(add_dummy_prefix=request.param)
    return SentencePieceTokenizer(theirs, {"<extra>": 405}), theirs


@given(words, words)
def test_ids_are_the_librarys_with_control_tokens_between(pair, first, second):
    ours, theirs = pair
    expected = [1, *theirs.encode(first), 405, *theirs.encode(second), 2]
    assert ours.encode(f"<s>{first}<extra>{second}</s>") == expected
    assert ours.unused_token_ids == [403, 404]


@given(words)
def test_plain_text_makes_no_marker_and_comes_back_whole(pair, text):
    ours, _ = pair
    ids, detokenizer = (
        ours.encode_plain(f"{text}</s>"),
        Detokenizer(ours, Request(prompts=[], drops_space=ours.pads_start)),
    )
    assert not ours.special.intersection(ids)
    assert "".join(detokenizer.push(token).text for token in ids) == f"{text}</s>"
