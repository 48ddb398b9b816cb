import anthropic
import pytest

from tests.support.models import engine_for
from tests.support.puppets import last_prompt, record_requests, script
from tests.support.serving import serving, user
from tests.support.tool_models import tool_model


class Puppet:
    """A model with tools and thinking, behind the real SDK, which checks every reply against its types."""

    def __init__(self, engine, client, sdk):
        self.engine, self.client, self.sdk = engine, client, sdk
        self.requests = record_requests(engine)
        self.model = engine.model.name

    def request(self, **fields):
        defaults = {"model": self.model, "max_tokens": 300, "messages": user("Hello")}
        return defaults | {"extra_body": {"temperature": 0}} | fields

    def says(self, text, **fields):
        """The message that a script makes, having checked that its stream adds up to the same."""
        script(self.engine, text)
        whole = self.sdk.messages.create(**self.request(**fields))
        with self.sdk.messages.stream(**self.request(**fields)) as stream:
            streamed = stream.get_final_message()
        assert gist(streamed) == gist(whole)
        return whole

    def prompt_for(self, **fields):
        self.sdk.beta.messages.create(**self.request(max_tokens=1, **fields))
        return last_prompt(self.engine, self.requests)


def gist(message):
    blocks = [block.model_dump(exclude={"id"}, exclude_none=True) for block in message.content]
    return blocks, message.stop_reason, message.stop_sequence, message.usage.output_tokens


@pytest.fixture(scope="module")
def puppet(tmp_path_factory):
    engine = engine_for(tool_model(tmp_path_factory.mktemp("messages"), "hermes"))
    with serving(engine) as client:
        options = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
        with anthropic.Anthropic(base_url=client.url, **options) as sdk:
            yield Puppet(engine, client, sdk)
