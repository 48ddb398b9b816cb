"""How each kind of model writes a tool call. The grammar and the parser are made from the same shapes.

A shape is a regular expression with three additions. A space stands for a little whitespace or none,
NAME stands for a tool's quoted name, and the part between [[ and ]] may be left out.
"""

import json
from collections.abc import Iterable
from dataclasses import dataclass, replace

GAP = r"[\x20\t\r\n]{0,8}"


@dataclass(frozen=True)
class CallSyntax:
    first: str  # the shape of all that comes before the first call's arguments
    later: str  # and before those of each further call
    tail: str  # after a call's arguments
    written: str  # a format string for a call, as the model would write it
    end: str = ""  # after the last call
    markers: tuple[str, ...] = ()  # texts that may be tokens of their own
    amid_text: bool = True  # a call may follow text, and not only start the answer
    short_ids: bool = False  # the template insists on ids of nine letters and digits
    alternative: "CallSyntax | None" = None  # another way to write one call that is the whole answer

    def write(self, name: str, arguments: str) -> str:
        return self.written % (json.dumps(name, ensure_ascii=False), arguments)


def pattern(shape: str, names: Iterable[str] = ()) -> str:
    """A regular expression that Python and llguidance read alike. Its only capturing group is the name."""
    plain = shape.replace("[[ ", "(?:").replace("]] ", ")?").replace(" ", GAP)
    quoted = (escaped(json.dumps(name, ensure_ascii=False)) for name in names)
    return plain.replace("NAME", f"({'|'.join(quoted)})")


def up_to_name(shape: str) -> str:
    """The part of a pattern that is the same for every tool. It ends with the quote that opens the name."""
    return pattern(shape.partition("NAME")[0]) + '"'


def from_name(shape: str, name: str) -> str:
    """The rest of that pattern, for one tool."""
    return escaped(json.dumps(name, ensure_ascii=False)[1:]) + pattern(shape.partition("NAME")[2])


def escaped(text: str) -> str:
    return "".join(c if c.isalnum() or not c.isascii() else rf"\x{ord(c):02x}" for c in text)


def lexemes(shape: str, name: str = "") -> str:
    """A shape in Lark, with a lexeme for each word.

    The lexer never backtracks. With one long lexeme, a JSON answer could not start the way a call does.
    """
    brackets = {"[[": "(", "]]": ")?"}
    return " ".join(brackets.get(word) or f"/{pattern(word, [name])}/ /{GAP}/" for word in shape.split())


CALL = r'\{ "name" : NAME , "arguments" :'
CALL_END = r" \}"
LLAMA_CALL = r'\{ [[ "type" : "function" , ]] "name" : NAME , "(?:parameters|arguments)" :'

# Qwen uses this one too.
HERMES = CallSyntax(
    first=f"<tool_call> {CALL}",
    later=f" <tool_call> {CALL}",
    tail=r" \} <\x2ftool_call>",
    written='<tool_call>\n{"name": %s, "arguments": %s}\n</tool_call>',
    markers=("<tool_call>", "</tool_call>"),
)
# A model that knows Hermes's syntax only from its prompt often leaves the markers out.
TAUGHT = replace(HERMES, alternative=replace(HERMES, first=CALL, tail=CALL_END, amid_text=False))
MISTRAL = CallSyntax(
    first=rf"\[TOOL_CALLS\] \[ {CALL}",
    later=f" , {CALL}",
    tail=r' [[ , "id" : "[0-9A-Za-z]{1,16}" ]] \}',
    end=r" \]",
    written='[TOOL_CALLS][{"name": %s, "arguments": %s}]',
    markers=("[TOOL_CALLS]",),
    short_ids=True,
)
LLAMA3 = CallSyntax(
    first=rf"[[ <\|python_tag\|> ]] {LLAMA_CALL}",
    later=f" ; {LLAMA_CALL}",
    tail=CALL_END,
    written='{"name": %s, "parameters": %s}',
    markers=("<|python_tag|>",),
    amid_text=False,
)
