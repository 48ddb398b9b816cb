"""`rushlight batch`: runs a file of requests, in the format of OpenAI's batches."""
