"""Writes the frame of a reply's grammar in llguidance's Lark: its reasoning, its text and its calls.

The JSON values inside that frame are rules of their own: `arguments0` and so on for the tools, and `answer`.
"""

from app.chat.reasoning import Block
from app.chat.tools.syntax import GAP, CallSyntax, from_name, lexemes, pattern, up_to_name
from app.chat.tools.toolbox import Toolbox

Rules = dict[str, str]  # each rule's body, by its name
ANYTHING = "(?s:.*)"


def start_rules(answers: list[str], block: Block, allows_text: bool, drops_space: bool) -> Rules:
    """`answers` names the rules of which one follows the reasoning."""
    opening = f"{GAP}<think>" if block == "may_open" else ""
    rules = {"thought[lazy]": rf"/{opening}{ANYTHING}<\x2fthink>/", "TEXT": f"/{ANYTHING}/"}
    if opening:
        # If text could match the reasoning too, a call that is only mulled over there would begin.
        rules["TEXT"] += f" & ~/{opening}{ANYTHING}/"

    # Free text takes any whitespace itself.
    thought = "thought" if allows_text else f"thought /{GAP}/"
    space = '" "?' if drops_space and not allows_text else ""
    lead = {"none": space, "may_open": f"({thought})? {space}", "open": thought}[block]
    return rules | {"start": f"{lead} ({' | '.join(answers)})"}


def constrained_call_rules(syntax: CallSyntax, toolbox: Toolbox) -> Rules:
    """The rule `calls`, for an answer that is nothing but calls."""
    shared, _, rest = syntax.first.partition("NAME")
    by_tool = (
        f"{lexemes(f'NAME{rest}', tool.name)} arguments{number}" for number, tool in enumerate(toolbox.tools)
    )
    first = f"{lexemes(shared)} ({' | '.join(by_tool)}) /{pattern(syntax.tail)}/"
    rules = {"first": first} | further_call_rules(syntax, toolbox)
    if toolbox.parallel:
        rules |= named_call_rules(syntax, toolbox)
    return rules


def optional_call_rules(syntax: CallSyntax, toolbox: Toolbox) -> Rules:
    """The rules `calls` and `text`, and `alternative` if the syntax has one.

    Nothing is enforced until a call has got as far as its arguments, so a `head` may turn out to be text.
    """
    before = "TEXT" if syntax.amid_text else r"/\s*/"
    heads = "head+" if syntax.amid_text else "head"
    rules = named_call_rules(syntax, toolbox) | {
        "head[lazy]": f"{before} /{up_to_name(syntax.first)}/",
        "first": f"{heads} call /{pattern(syntax.tail)}/",
        "text": f"({heads})? TEXT",
    }
    if syntax.amid_text and not syntax.end and toolbox.parallel:
        # Each call stands by itself, so text may come between calls and after them.
        rules["calls"] = "first+ text"
    else:
        rules |= further_call_rules(syntax, toolbox)
    if alternative := syntax.alternative:
        rules["alternative_head[lazy]"] = rf"/\s*{up_to_name(alternative.first)}/"
        rules["alternative"] = f"alternative_head (call /{pattern(alternative.tail)}/ | calls | text)"
    return rules


def named_call_rules(syntax: CallSyntax, toolbox: Toolbox) -> Rules:
    """The rule `call`, which starts inside the name's quotes and ends after the arguments.

    All that precedes the name is left to one shared lexeme. With one for each tool, the lexer would stall.
    """
    rules = {}
    calls = []
    for number, tool in enumerate(toolbox.tools):
        rules[f"name{number}[lazy]"] = f"/{from_name(syntax.first, tool.name)}/"
        calls.append(f"name{number} /{GAP}/ arguments{number}")
    return rules | {"call": " | ".join(calls)}


def further_call_rules(syntax: CallSyntax, toolbox: Toolbox) -> Rules:
    """The rule `calls`: the rule `first`, and any calls that follow it directly."""
    end = f"/{pattern(syntax.end)}/" if syntax.end else ""
    if not toolbox.parallel:
        return {"calls": f"first {end}"}
    return {
        "calls": f"first later* {end}",
        "later": f"/{up_to_name(syntax.later)}/ call /{pattern(syntax.tail)}/",
    }
