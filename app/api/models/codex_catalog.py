"""The served model as Codex's model catalog describes one.

Without an entry, Codex assumes a large window and a model that sees images, and offers no `apply_patch`.
"""

from msgspec import Struct

# Codex requires an entry to bring a system prompt. A short one saves thousands of tokens of prefill.
INSTRUCTIONS = """\
You are a coding agent, working in the user's project from a terminal.
Answer a question directly if you can. Otherwise use the tools to look at files and run commands.
Read a file before you change it, and change it with apply_patch. Change only what the task needs.
Do not delete or overwrite the user's work unless you are asked to.
Check your changes when you can. End by saying briefly what you did, and what is left."""
# One tool result may fill an eighth of the window, up to the limit that Codex uses for its own models.
RESULTS_PER_WINDOW = 8
MAX_RESULT_TOKENS = 10_000


class TruncationPolicy(Struct, tag_field="mode", tag="tokens"):
    limit: int


class CatalogEntry(Struct):
    slug: str
    display_name: str
    context_window: int
    truncation_policy: TruncationPolicy
    base_instructions: str = INSTRUCTIONS
    input_modalities: tuple[str, ...] = ("text",)
    apply_patch_tool_type: str = "freeform"
    shell_type: str = "unified_exec"

    # Codex refuses an entry that lacks any of these.
    visibility: str = "list"
    priority: int = 0
    supported_in_api: bool = True
    support_verbosity: bool = False
    supported_reasoning_levels: tuple[str, ...] = ()
    experimental_supported_tools: tuple[str, ...] = ()


def catalog_entry(name: str, context_length: int) -> CatalogEntry:
    result_tokens = min(context_length // RESULTS_PER_WINDOW, MAX_RESULT_TOKENS)
    return CatalogEntry(name, name, context_length, TruncationPolicy(result_tokens))
