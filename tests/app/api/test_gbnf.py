import pytest
from llguidance import LLTokenizer

from app.api.openai.gbnf import BadGbnf, gbnf_to_lark
from engine.sampling.grammar_trial import fault_in, new_matcher

BYTES = LLTokenizer("byte")
# Recursion that adds nothing, so that the other translation is tried on the same language.
RECURSION = '\nunused ::= "(" unused ")" | "x"'


def accepts(gbnf, text):
    matcher = new_matcher(BYTES, gbnf_to_lark(gbnf))
    assert not fault_in(matcher)
    return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()


@pytest.mark.parametrize("more", ["", RECURSION], ids=["regular", "recursive"])
@pytest.mark.parametrize(
    ("gbnf", "good", "bad"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', ["cats", "ss"], ["cat", "s"]),
        ('root ::= ("a" | "ab") "bc"', ["abc", "abbc"], ["ab"]),
        ("root ::= .{2}", ["a\n", "🦊é"], ["a"]),
        (r'root ::= "\u00e9\x41\U0001F98A\"\\\n/#[" # a comment', ['éA🦊"\\\n/#['], ["é"]),
        (r"root ::= [-a-c\]^&&/-] [^\x00-\x1F]", ["-x", "bé", "]x", "&x", "/x"], ["dx", "a\n"]),
        ('root ::= | "ab"{ 2, } "c"{0,1} "d"{0} () ""', ["", "abab", "abababc"], ["ab", "abb", "ababd"]),
        ('root ::=\n  start (\n  "," My-rule |\n  )\nstart ::= "a"+?\nMy-rule ::= "b"', ["aa,b", ""], ["a,"]),
        ('root ::= "(" root* ")"', ["()", "(()())"], ["(()"]),
    ],
)
def test_the_language_is_kept(gbnf, more, good, bad):
    assert [text for text in good + bad if accepts(gbnf + more, text)] == good


@pytest.mark.parametrize(
    ("gbnf", "cause"),
    [
        ('a ::= "a"', "no rule called 'root'"),
        ("root ::= a", "no rule called 'a'"),
        ('root ::= "a"\nb ::= "b', "line 2"),
        ("root ::= <think>", "'<think>'"),
        ('"a"', "'::='"),
        ('root ::= ("a"', "bracket open"),
        ('root ::= "a")', "not open"),
        ("root ::= *", "nothing before"),
        (r'root ::= "\q"', "escape"),
        (r'root ::= "\UFFFFFFFF"', "escape"),
        ("root ::= []", "empty"),
        pytest.param('root ::= "a"{1,' + " " * 500_000, "line 1", id="spaces"),
        pytest.param("root ::= " + "(" * 100_000, "nests", id="deep"),
        pytest.param('root ::= "a"' + "*" * 100_000, "repetition", id="repeated"),
    ],
)
def test_a_fault_is_named(gbnf, cause):
    with pytest.raises(BadGbnf, match=cause):
        gbnf_to_lark(gbnf)
