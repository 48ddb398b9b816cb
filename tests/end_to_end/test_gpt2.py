"""GPT-2's real weights, from the hub and in nanoGPT's layout, against transformers."""

import pytest
import torch
import transformers

from tests.support.models import PROSE, all_logits, engine_for, mean_kl
from tests.support.serving import serving

GPT2 = "openai-community/gpt2"
PROMPTS = ["The capital of France is", "Once upon a time, there was a", "def fibonacci(n):", "In 1969, the"]


@pytest.fixture(scope="module")
def oracle():
    return transformers.AutoModelForCausalLM.from_pretrained(
        GPT2
    ), transformers.AutoTokenizer.from_pretrained(GPT2)


def test_the_hubs_weights_stay_close_at_int8(oracle):
    model, tokenizer = oracle
    tokens = tokenizer.encode(PROSE[20_000:22_000])
    with torch.no_grad():
        divergence = mean_kl(model(torch.tensor([tokens])).logits[0], all_logits(engine_for(GPT2), tokens))
    print(f"GPT-2: mean KL {divergence:.4f} over {len(tokens)} tokens")
    assert divergence <= 0.004


@pytest.mark.parametrize(("precision", "near_tie"), [("float32", 0), ("int8", 0.1)])
def test_a_nanogpt_checkpoint_gives_transformers_greedy_text(oracle, tmp_path, precision, near_tie):
    model, tokenizer = oracle
    state = {name: t.T if ".h." in name and t.dim() == 2 else t for name, t in model.state_dict().items()}
    padded = torch.cat([state["lm_head.weight"], torch.zeros(47, 768)])
    state |= {"lm_head.weight": padded, "transformer.wte.weight": padded}
    arguments = {"n_layer": 12, "n_head": 12, "n_embd": 768, "block_size": 1024, "bias": True}
    torch.save({"model": state, "model_args": arguments}, tmp_path / "ckpt.pt")
    # Scoring the sample text under each assumed setting takes minutes in float32.
    engine = engine_for(tmp_path / "ckpt.pt", precision=precision, tests_assumptions=precision == "int8")
    with serving(engine) as client:
        reply = client.post("/v1/completions", json={"prompt": PROMPTS, "temperature": 0, "max_tokens": 20})
    (tmp_path / "ckpt.pt").unlink()
    for prompt, choice in zip(PROMPTS, reply.json()["choices"], strict=True):
        ids = torch.tensor(tokenizer.encode(prompt + choice["text"]))
        logits = model(ids[None]).logits[0, -21:-1]
        behind_the_best = logits.amax(dim=1) - logits.gather(1, ids[-20:, None])[:, 0]
        assert len(ids) == len(tokenizer.encode(prompt)) + 20
        assert behind_the_best.max() <= near_tie
