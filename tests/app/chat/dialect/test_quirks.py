"""Quirks of real templates that trl does not ship, each in a small template of its own."""

import pytest

from app.chat.tools.toolbox import Tool
from tests.support.models import CHATML, engine_for
from tests.support.real_templates import QUESTION, TemplateModel, calls_of

TOOLS = [Tool("find", "Finds", {"type": "object", "properties": {"what": {"type": "string"}}})]
CALL = [("find", {"what": "a"})]
# As SmolLM3's does, it lists tools from a variable of its own, and ignores earlier calls.
LISTS_ONLY = "{% if xml_tools %}Use <tool_call></tool_call> for {{ xml_tools | tojson }}{% endif %}" + CHATML
# As Mistral Nemo's does, it drops the text beside calls, and lets only texts take turns.
DROPS_TEXT = """{{ tools | tojson }}{% set ns = namespace(turns=0) %}{% for m in messages %}
{%- if m.tool_calls %}[TOOL_CALLS][{% for c in m.tool_calls %}{{ c.function | tojson }}
{{- '' if loop.last else ', ' }}{% endfor %}]<|im_end|>
{%- elif m.role == 'tool' %}[RESULT]{{ m.content }}[/RESULT]
{%- else %}{% if (m.role == 'user') != (ns.turns % 2 == 0) %}{{ raise_exception('take turns') }}{% endif %}
{%- set ns.turns = ns.turns + 1 %}
{%- if m.role == 'user' %}[INST]{{ m.content }}[/INST]{% else %}{{ m.content }}<|im_end|>{% endif %}
{%- endif %}{% endfor %}"""


def chatml_with(call, reasoning=""):
    return (
        "{{ tools | tojson }}{% for m in messages %}<|im_start|>{{ m.role }}\n"
        + reasoning
        + "{{ m.content }}{% for c in m.tool_calls or [] %}{% set f = c.function %}"
        + call
        + "{% endfor %}<|im_end|>\n{% endfor %}"
        + "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )


@pytest.fixture(scope="module")
def base(tiny):
    return engine_for(tiny).model


def exchange(text):
    call = {"role": "assistant", "content": text, "tool_calls": calls_of(*CALL)}
    return [*QUESTION, call, {"role": "tool", "tool_call_id": "call00000", "content": "Found"}]


def test_a_template_that_only_lists_tools_keeps_its_own_prompt(base):
    model = TemplateModel(base, LISTS_ONLY)
    prompt = model.prompt(exchange("Wait."), TOOLS)
    assert prompt.startswith("Use <tool_call></tool_call> for [{")
    assert prompt.endswith(
        'Wait.\n<tool_call>\n{"name": "find", "arguments": {"what": "a"}}\n</tool_call><|im_end|>\n'
        "<|im_start|>tool\nFound<|im_end|>\n<|im_start|>assistant\n"
    )
    assert "You can use these tools" not in prompt


def test_text_beside_a_call_is_put_back_where_the_model_wrote_it(base):
    model = TemplateModel(base, DROPS_TEXT)
    later = [{"role": "assistant", "content": "Here."}, *QUESTION]
    for more in ([], later):
        expected = model.rendered([*exchange(""), *more], TOOLS, opens_reply=True)
        assert model.prompt([*exchange("Wait."), *more], TOOLS) == expected.replace("[TOOL_C", "Wait.[TOOL_C")


@pytest.mark.parametrize(
    "call",
    [
        "<|go|>{{ f.name }}:{{ loop.index0 }}<|with|>{{ f.arguments | tojson }}<|done|>",
        '<use>{"{{ f.name }}": {{ f.arguments | tojson }}}</use>',
        "[CALL]{{ f.name }}[CALL_ID]{{ c.id }}[ARGS]{{ f.arguments | tojson }}",
        '<do name="{{ f.name }}">{% for k, v in f.arguments.items() %}<with key="{{ k }}">'
        "{{ v if v is string else v | tojson }}</with>{% endfor %}</do>",
        "{{ f.name }}({% for k, v in f.arguments.items() %}{{ k }}: {{ v | tojson }}"
        "{{ '' if loop.last else '; ' }}{% endfor %}){{ '' if loop.last else ' ' }}",
    ],
)
def test_a_syntax_that_no_model_has_yet_is_learnt(base, call):
    thought = "{% if m.reasoning_content %}<muse>{{ m.reasoning_content }}</muse>{% endif %}"
    model = TemplateModel(base, chatml_with(call, thought))
    text = model.written(TOOLS, calls_of(*CALL * 2), reasoning_content="Hm")
    reply = model.read(text, TOOLS)
    assert (reply.reasoning, reply.content, reply.decoded_calls) == ("Hm", "", CALL * 2)
    for required in (False, True):
        assert model.allows(model.prepare(TOOLS, required), text)
        assert not model.allows(model.prepare(TOOLS, required), text.replace("what", "when"))


def test_start_up_says_which_syntax_is_used(base):
    def described(source):
        return TemplateModel(base, source).prompter.tool_dialect.describe_calls()

    assert described(DROPS_TEXT).endswith('[TOOL_CALLS][{"name": "NAME", "arguments": {"KEY": "VALUE"}}]')
    assert "taught a general syntax, since its template has none" in described(CHATML)
    assert "not understood" in described(chatml_with("{{ f.arguments | tojson }} to {{ f.name }}"))
