"""Learns the variables through which a template is told whether to reason, and how hard."""

from typing import get_args

from app.chat.dialect.trials import AdaptedTemplate
from app.chat.reasoning import Effort, ReasoningControls

EFFORT_VARIABLES = ("reasoning_effort", "reasoning_strength")
NO_SUCH_EFFORT = "trialeffort"
USUAL_EFFORTS: tuple[Effort, ...] = ("low", "medium", "high")


def learn_controls(template: AdaptedTemplate) -> ReasoningControls:
    # DeepSeek's templates call the switch `thinking`.
    reads_thinking = template.trial(thinking=True) != template.trial(thinking=False)
    switches = ("enable_thinking", "thinking") if reads_thinking else ("enable_thinking",)
    for variable in EFFORT_VARIABLES:
        if variable in template.template.source and (efforts := known_efforts(template, variable)):
            without_reasoning = template.trial(**{variable: "none"})
            is_off_by_default = "none" in efforts and template.trial() == without_reasoning
            return ReasoningControls(switches, variable, efforts, is_off_by_default)
    return ReasoningControls(switches)


def known_efforts(template: AdaptedTemplate, variable: str) -> tuple[Effort, ...]:
    """A template may refuse an effort that it does not know, replace it with its default, or copy it."""

    def prompt(effort: str) -> str:
        return template.trial(enable_thinking=True, **{variable: effort}).lower()

    with_unknown = prompt(NO_SUCH_EFFORT)
    if NO_SUCH_EFFORT in with_unknown:
        return USUAL_EFFORTS
    prompts = {effort: prompt(effort) for effort in get_args(Effort)}
    if len(set(prompts.values())) == 1:
        return ()
    return tuple(
        effort for effort, text in prompts.items() if text and (text != with_unknown or effort in text)
    )
