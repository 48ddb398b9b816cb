"""The lines of a batch's files."""

import json

from tests.support.serving import CHAT, Client


def request(custom_id, prompt="Hello", url=CHAT, **fields):
    body = Client.body(prompt, **fields) if url == CHAT else fields
    return json.dumps(
        {"custom_id": custom_id, "method": "POST", "url": url, "body": body}, ensure_ascii=False
    )


def said(result):
    return result["response"]["body"]["choices"][0]["message"]["content"]


def statuses(results):
    return [result["response"]["status_code"] for result in results]
