"""The served models: which there are, how they load and unload, and who is using them."""
