"""Stored responses, through the openai SDK."""

import openai


def sdk_for(client, key="a"):
    return openai.OpenAI(base_url=f"{client.url}/v1", api_key=key, max_retries=0)


def respond(sdk, text, **fields):
    return sdk.responses.create(model="tiny", input=text, max_output_tokens=3, temperature=0, **fields)
