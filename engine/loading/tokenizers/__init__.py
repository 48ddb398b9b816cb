"""Each format of tokenizer, read as a `Vocabulary`."""
