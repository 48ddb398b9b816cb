"""From logits to tokens: penalties, grammars, logprobs and the batched sampler."""
