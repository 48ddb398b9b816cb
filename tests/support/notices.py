"""A model that has something to say at start-up."""

from tests.support.adapters import edit_config, save_adapter

WRONG_BASE = "tuned: The adapter was trained on someone/else."


def adapter_of_another_base(parent, base):
    folder = parent / "tuned"
    save_adapter(folder, base)
    edit_config(folder, base_model_name_or_path="someone/else")
    return folder
