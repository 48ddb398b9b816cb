"""A rewritten grammar against its original, both followed by llguidance."""

import json
import random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.chat.tools.grammar.input_grammar import COMMON, json_escaped
from tests.support.lark import accepts, matcher_for

pytestmark = pytest.mark.slow
CHARACTERS = 'abnNu01 +*/#-()[],"\\\n\r\t\f\b\x00\x1f\x7fé😀'
EDITS = r"""
// Lines of free text, each ended by a terminal of its own.
start: "BEGIN" LF edit+ "END" LF?
?edit: "file " path LF change* -> update
     | "drop " path LF
path: /.+/
change: ("+" | "-") /(.*)/ LF
%import common.LF
"""
NESTED_LISTS = r"""
start: value
value: "[" [value ("," value)*] "]" | TEXT | INT
%import common.ESCAPED_STRING -> TEXT
%import common (INT, WS)
%ignore WS
"""
GRAMMARS = [
    EDITS,
    NESTED_LISTS,
    r'start: "a\"b" | "\\n" | "\n" "\t"~2..3 | "\x00\u001f\x7f" | "é\ud83d\ude00/" | ""',
    r'start: "n\nb\"."i+',
    r'start: ("\t".."#" | "[".."a"){1,4}',
    r"start: /.{2,3}/",
    r"start: /.{2,3}/s",
    r"start: /(?s:.).((?s).(?-s).)./",
    r"start: /(?i)[^b]\n(?P<rest>n|\x22|\u{5c})*/",
    r"start: /^\s\S\W\D\p{Cc}\PL$/",
    r'start: /[]\\"][^]a][[:cntrl:]][\x00-a&&[^\n]][\s--\t][\n]/',
    'start: /"\t\n+/',
    r"start: /[\s\S]+/",
    "start: BOTH\nBOTH: /[ab\\n]*/ & /.*\\n.*/",
    'start: "a" "\\"" "b"\n%ignore /\\s+/',
    *(f"start: {name}\n%import common.{name}" for name in [*COMMON, "SIGNED_NUMBER"]),
]


def quoted_matcher(lark):
    return matcher_for(f'start: "\\"" inside "\\""\ninside: %lark {{\n{json_escaped(lark)}}}')


def written_by(matcher, rng):
    """A random text that the matcher accepts, or else a start of one."""
    matcher = matcher.deep_copy()
    text = ""
    while len(text) < 60 and not (matcher.is_accepting() and rng.random() < 0.3):
        mask = matcher.compute_logit_bias()
        allowed = [chr(byte) for byte in range(128) if mask[byte]]
        allowed += [
            wide for wide in "é😀" if matcher.validate_tokens(list(wide.encode())) == len(wide.encode())
        ]
        likely = [character for character in allowed if character in CHARACTERS]
        if not allowed:
            break
        text += rng.choice(likely if likely and rng.random() < 0.8 else allowed)
        matcher.consume_tokens(list(text[-1].encode()))
    return text


def assert_same_texts(lark, rounds=150):
    original, quoted = matcher_for(lark), quoted_matcher(lark)
    rng = random.Random(0)
    accepted = 0
    for _ in range(rounds):
        text = written_by(original, rng)
        accepted += accepts(original, text)
        cut = rng.randint(0, len(text))
        changed = text[:cut] + rng.choice(["", *CHARACTERS]) + text[cut + rng.randint(0, 1) :]
        for tried in (text, changed):
            assert accepts(quoted, json.dumps(tried, ensure_ascii=False)) == accepts(original, tried), tried
        # Whatever the rewritten grammar lets a model write is JSON, and holds a text of the original.
        written = written_by(quoted, rng)
        if accepts(quoted, written):
            assert accepts(original, json.loads(written)), written
    assert accepted


@pytest.mark.parametrize("lark", GRAMMARS, ids=range(len(GRAMMARS)))
def test_the_same_texts_are_accepted(lark):
    assert_same_texts(lark)


ATOMS = st.sampled_from([".", "n", '"', r"\\", r"\n", r"\s", r"\S", r"[^a\t]", r'[\x00-"]', r"\/", "é"])
PATTERNS = st.recursive(
    ATOMS,
    lambda inner: (
        st.builds("{}{}".format, inner, inner)
        | st.builds("({}{}|{})".format, st.sampled_from(["", "?i:", "?s:", "?-s:"]), inner, inner)
        | st.builds("(?:{}){}".format, inner, st.sampled_from(["*", "+", "?", "{2}"]))
    ),
    max_leaves=6,
)


@settings(max_examples=20, deadline=None)
@given(PATTERNS)
def test_any_regex_keeps_its_texts(pattern):
    assert_same_texts(f"start: /{pattern}/", rounds=20)


def test_a_line_may_hold_escapes_and_then_end():
    edit = 'BEGIN\nfile a "b".txt\n+print("x\\n")\t\n-\nEND\n'
    assert accepts(quoted_matcher(EDITS), json.dumps(edit))
    assert not accepts(quoted_matcher(EDITS), json.dumps(edit.replace("+", "")))


def test_ignored_text_may_stand_between_the_parts_of_a_fused_grammar():
    quoted = quoted_matcher('start: "(" /[a"]+/ "\\n" ")"\n%ignore "#"')
    assert accepts(quoted, json.dumps('(#a"##\n#)'))
    assert not accepts(quoted, json.dumps("(a#a\n)"))


@pytest.mark.parametrize(
    ("lark", "cause"),
    [
        ('other: "a"', "no rule called 'start'"),
        ('start: "a"\nstart: "b"', "defined twice"),
        ('start: %json {"type": "string"}', "%json"),
        ("start: <|im_end|>", "im_end"),
        ('start: "a" }\nextra: %lark { start: "b"', "syntax at '}'"),
        ("start: TEXT\nTEXT: ~/a/", "~/a/"),
        ("start[lazy]: /.*a/", "no options"),
        ("start: /a b/x", "flag 'x'"),
        ("start: /[a/", "not closed"),
        (r"start: /\q/", "not valid in a regex"),
        (r'start: "\q"', "malformed"),
        ("start: NAME\n%import python.NAME", "only the terminals of 'common'"),
        ('start: /.+/ "\\n" missing', "'missing' is not defined"),
        ('start: /.+/ "\\n" start?', "'start' is recursive"),
        (f"start: /[{'a' * 2000}]/", "too many or too long"),
        (f"start: /{'.' * 100_000}/", "regexes are too long"),
    ],
    ids=lambda value: value[:30],
)
def test_what_cannot_be_rewritten_is_refused_with_the_cause(lark, cause):
    with pytest.raises(ValueError, match=cause):
        json_escaped(lark)
