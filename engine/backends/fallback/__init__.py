"""Runners for models that the decoder cannot express. They run one sequence at a time."""
