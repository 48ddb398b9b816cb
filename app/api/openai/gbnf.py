"""Translates GBNF, llama.cpp's notation for grammars, into Lark.

GBNF has no lexer, while Lark's is greedy and never backtracks. llguidance's own converter makes a lexeme of
each simple rule, and so `root ::= word "s"` never ends. Here a grammar without recursion becomes one lexeme,
and any other gets a lexeme for each character. Both keep the language as it is.
"""

import re
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from graphlib import CycleError, TopologicalSorter
from typing import NamedTuple

from app import limits

# The repeats are possessive, since backtracking over a long run of spaces would hold the GIL for minutes.
TOKEN = re.compile(
    r"""
      (?P<space>   \s+ | \#[^\r\n]* )
    | (?P<head>    [\w-]++ (?=\s*+::=) )
    | (?P<defines> ::= )
    | (?P<name>    [\w-]+ )
    | (?P<literal> " (?:[^"\\]|\\.)*+ " )
    | (?P<set>     \[ (?:[^\]\\]|\\.)*+ \] | \. )
    | (?P<repeat>  [*+?] | \{ \s*+ [0-9]{1,9} \s*+ (?:, \s*+ [0-9]{0,9} \s*+)? \} )
    | (?P<bracket> [()|] )
    """,
    re.VERBOSE | re.DOTALL,
)
CHARACTER = re.compile(r"\\x[0-9a-fA-F]{2}|\\u[0-9a-fA-F]{4}|\\U[0-9a-fA-F]{8}|\\.|.", re.DOTALL)
ESCAPES = {"n": "\n", "r": "\r", "t": "\t"} | {character: character for character in '\\"[]-'}
NOTHING = '""'


class BadGbnf(Exception):
    """Its message completes the words "the grammar is not valid: "."""


class Token(NamedTuple):
    kind: str
    text: str


def gbnf_to_lark(gbnf: str) -> str:
    rules = rules_in(gbnf)
    uses = {name: {token.text for token in body if token.kind == "name"} for name, body in rules.items()}
    if missing := {"root"}.union(*uses.values()) - rules.keys():
        raise BadGbnf(f"it has no rule called {min(missing)[:60]!r}")

    # In Lark, a name in capitals is a lexeme.
    is_one_lexeme = not is_recursive(uses)
    stem = "RULE" if is_one_lexeme else "rule"
    names = {name: f"{stem}{number}" for number, name in enumerate(rules)}
    lines = [f"{names[name]}: {lark_body(name, body, names, is_one_lexeme)}" for name, body in rules.items()]
    return "\n".join([f"start: {names['root']}", *lines])


def tokens_in(gbnf: str) -> Iterator[Token]:
    position = 0
    while position < len(gbnf):
        found = TOKEN.match(gbnf, position)
        if not found or not found.lastgroup:
            line = gbnf.count("\n", 0, position) + 1
            raise BadGbnf(f"line {line} cannot be read from {gbnf[position : position + 20]!r}")
        if found.lastgroup != "space":
            yield Token(found.lastgroup, found[0])
        position = found.end()


def rules_in(gbnf: str) -> dict[str, list[Token]]:
    rules: dict[str, list[Token]] = {}
    body: list[Token] | None = None
    tokens = tokens_in(gbnf)
    for token in tokens:
        if token.kind == "head":
            body = rules[token.text] = []
            next(tokens)  # its `::=`
        elif body is None or token.kind == "defines":
            raise BadGbnf("each rule must start with a name and '::='")
        else:
            body.append(token)
    return rules


def is_recursive(uses: Mapping[str, set[str]]) -> bool:
    try:
        TopologicalSorter(uses).prepare()
    except CycleError:
        return True
    return False


def lark_body(rule: str, body: list[Token], names: Mapping[str, str], is_one_lexeme: bool) -> str:
    # The items of each open bracket, with the rule's own first.
    levels: list[list[str]] = [[]]
    for kind, text in body:
        items = levels[-1]
        if text == "(":
            levels.append([])
        elif text == ")":
            if len(levels) == 1:
                raise BadGbnf(f"the rule {rule[:60]!r} closes a bracket that is not open")
            levels.pop()
            levels[-1].append(f"({' '.join(items) or NOTHING})")
        elif text == "|":
            items.append(text)
        elif kind == "repeat":
            if not items or items[-1] == "|":
                raise BadGbnf(f"the rule {rule[:60]!r} has nothing before a {text!r}")
            items[-1] = repeated(items[-1], text)
        elif kind == "name":
            items.append(names[text])
        elif kind == "set":
            items.append(character_set(text))
        else:
            items.append(literal(text, is_one_lexeme))
        if len(levels) > limits.NESTING:
            raise BadGbnf(f"the rule {rule[:60]!r} nests more than {limits.NESTING} brackets")
    if len(levels) > 1:
        raise BadGbnf(f"the rule {rule[:60]!r} leaves a bracket open")
    return " ".join(levels[0]) or NOTHING


def repeated(item: str, repeat: str) -> str:
    repeat = "".join(repeat.split())
    if re.fullmatch(r"\{(0+,)?0+\}", repeat):
        return NOTHING  # llguidance refuses a count of none
    if item.startswith("(" * limits.NESTING):
        raise BadGbnf("it repeats a repetition too often")
    return f"({item}{repeat})"


def literal(quoted: str, is_one_lexeme: bool) -> str:
    patterns = [exactly(unescaped(character)) for character in CHARACTER.findall(quoted[1:-1])]
    if not patterns:
        return NOTHING
    if is_one_lexeme:
        return f"/{''.join(patterns)}/"
    return "(" + " ".join(f"/{pattern}/" for pattern in patterns) + ")"


def character_set(written: str) -> str:
    if written == ".":
        return "/(?s:.)/"
    negation = "^" if written.startswith("[^") else ""
    characters = deque(CHARACTER.findall(written[1 + len(negation) : -1]))
    members = []
    while characters:
        members.append(exactly(unescaped(characters.popleft())))
        # A hyphen makes a range only between two characters.
        if len(characters) > 1 and characters[0] == "-":
            members += [characters.popleft(), exactly(unescaped(characters.popleft()))]
    if not members:
        raise BadGbnf("a set of characters is empty")
    return f"/[{negation}{''.join(members)}]/"


def unescaped(written: str) -> str:
    if len(written) == 1:
        return written
    if len(written) == 2 and written[1] in ESCAPES:
        return ESCAPES[written[1]]
    if len(written) > 2 and int(written[2:], 16) <= sys.maxunicode:
        return chr(int(written[2:], 16))
    raise BadGbnf(f"the escape {written!r} is unknown")


def exactly(text: str) -> str:
    """A pattern for just this text. Code points keep it clear of both Lark's and the regex's syntax."""
    return re.sub(r"[^0-9A-Za-z]", lambda found: f"\\x{{{ord(found[0]):x}}}", text)
