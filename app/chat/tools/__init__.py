"""Tool calls and structured output: what goes into the prompt, the grammar, and the parser."""
