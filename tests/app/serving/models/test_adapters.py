import openai
import pytest

from app.errors import StartupError
from tests.support.adapters import save_adapter
from tests.support.models import byte_level_tokenizer, engine_for, random_model, save_model
from tests.support.serving import command, serving, serving_models, user


@pytest.fixture(scope="module")
def adapters(tiny, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapters")
    save_adapter(folder / "sql", tiny)
    tokenizer = byte_level_tokenizer()
    tokenizer.add_special_tokens(["<|verse|>"])
    save_model(folder / "poems", random_model(), "<|verse|>{{ messages[0].content }}", tokenizer)
    (folder / "poems" / "model.safetensors").unlink()
    save_adapter(folder / "poems", tiny, seed=2, resize=404)
    return str(folder / "sql"), str(folder / "poems")


def test_each_is_served_under_its_own_name_with_its_own_tokens(tiny, adapters):
    with serving(engine_for(tiny, adapter=adapters), served_name=("base",)) as client:
        sdk = openai.OpenAI(base_url=f"{client.url}/v1", api_key="none")
        listed = [(model.id, model.parent) for model in sdk.models.list()]
        assert listed == [("base", None), ("sql", "base"), ("poems", "base")]
        replies = [
            sdk.chat.completions.create(model=name, messages=user("a"), temperature=0, max_tokens=12)
            for name, _ in listed
        ]
        assert [reply.model for reply in replies] == ["base", "sql", "poems"]
        assert len({reply.choices[0].message.content for reply in replies}) == 3
        assert replies[2].usage.prompt_tokens == 2 < replies[1].usage.prompt_tokens
        assert client.text("a", max_tokens=12) == replies[0].choices[0].message.content

        def complete(model):
            return client.post("/v1/completions", json={"model": model, "prompt": [403], "max_tokens": 1})

        assert [complete(model).status_code for model in ("poems", "sql", "other")] == [200, 400, 404]
        completed = [client.metric("requests_total", model=name, outcome="completed") for name, _ in listed]
        assert completed == [2, 1, 2]
        assert client.metric("requests_running", model="sql") == 0


def test_two_models_cannot_have_one_name(tiny, adapters):
    with (
        pytest.raises(StartupError, match="Two models would be served as sql"),
        serving_models(tiny, adapter=adapters, served_name="sql"),
    ):
        pass


@pytest.mark.slow
def test_the_command(tiny, adapters):
    with command(tiny, *adapters, "--system-prompt", "Be brief.") as client:
        assert "sql (an adapter of tiny)" in client.banner
        assert client.text(model="poems") != client.text(model="sql")
