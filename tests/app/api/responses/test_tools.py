"""Namespaces, custom tools and hosted tools, and the requests in which Codex sends them."""

import json

import pytest

from app import limits
from tests.support.puppets import last_prompt, record_requests, script
from tests.support.serving import events_in, user

CITY = {"type": "object", "properties": {"city": {"type": "string"}}}
WEATHER = {"type": "function", "name": "weather", "description": "Rain?", "parameters": CITY, "strict": False}
SKY = {"type": "namespace", "name": "sky", "description": "Forecasts.", "tools": [WEATHER]}
SEA = SKY | {"name": "sea"}
GRAMMAR = 'start: line+\nline: "+" /.*/ "\\n"'
EDIT = {
    "type": "custom",
    "name": "edit",
    "format": {"type": "grammar", "syntax": "lark", "definition": GRAMMAR},
}
LINES = '+say("é\\n")\n+\t😀\n'
SEARCH = {"type": "web_search", "external_web_access": False}
IGNORED = "x-rushlight-ignored-tools"


def call(name, **arguments):
    return (
        f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments}, ensure_ascii=False)}\n</tool_call>"
    )


def offered_in(prompt):
    tools, _ = json.JSONDecoder().raw_decode(prompt.partition("TOOLS ")[2])
    return {tool["function"]["name"]: tool["function"] for tool in tools}


def allowed(mode, *tools):
    return {"type": "allowed_tools", "mode": mode, "tools": list(tools)}


def test_a_call_in_a_namespace_comes_apart_and_goes_back_whole(served):
    engine, _, sdk = served
    requests = record_requests(script(engine, call("sea__weather", city="Oslo")))
    fields = {"model": "m", "tools": [WEATHER, SKY, SEA]}
    [item] = sdk.responses.create(**fields, input="Hi").output
    assert (item.namespace, item.name, item.arguments) == ("sea", "weather", '{"city": "Oslo"}')
    offered = offered_in(last_prompt(engine, requests))
    assert list(offered) == ["weather", "sky__weather", "sea__weather"]
    assert offered["sky__weather"]["description"] == "Rain?\n\nAbout the sky tools: Forecasts."

    result = {"type": "function_call_output", "call_id": item.call_id, "output": "rain"}
    sdk.responses.create(**fields, input=[*user("Hi"), item, result], max_output_tokens=1)
    assert '<tool_call>{"name": "sea__weather"' in last_prompt(engine, requests)


@pytest.mark.parametrize(
    ("choice", "names"),
    [
        ({"type": "function", "name": "weather", "namespace": "sea"}, ["sea__weather"]),
        ({"type": "custom", "name": "edit"}, ["files__edit"]),
        (allowed("required", {"type": "namespace", "name": "sky"}, SEARCH), ["sky__weather"]),
        ("required", ["sky__weather", "sea__weather", "files__edit"]),
    ],
)
def test_a_tool_choice_reaches_into_namespaces(served, choice, names):
    engine, _, sdk = served
    requests = record_requests(script(engine, "No call"))
    tools = [SKY, SEA, SKY | {"name": "files", "tools": [EDIT]}, SEARCH]
    response = sdk.responses.create(
        model="m",
        input="Hi",
        tools=tools,
        tool_choice=choice,
        max_output_tokens=120,
        temperature=0,
        reasoning={"effort": "none"},
    )
    assert list(offered_in(last_prompt(engine, requests))) == names
    assert f"{response.output[0].namespace}__{response.output[0].name}" in names


def test_a_custom_tools_input_is_streamed_raw_then_stored_and_chained(served):
    engine, _, sdk = served
    requests = record_requests(script(engine, call("edit", input=LINES)))
    with sdk.responses.stream(model="m", input="Hi", tools=[EDIT]) as stream:
        events, final = list(stream), stream.get_final_response()
    deltas = [event.delta for event in events if event.type == "response.custom_tool_call_input.delta"]
    [done] = [event.input for event in events if event.type == "response.custom_tool_call_input.done"]
    [item] = sdk.responses.retrieve(final.id).output
    assert len(deltas) > 1
    assert "".join(deltas) == done == item.input == LINES
    assert (item.type, item.name, item.status) == ("custom_tool_call", "edit", "completed")
    assert offered_in(last_prompt(engine, requests))["edit"]["description"].endswith(GRAMMAR)

    result = [{"type": "custom_tool_call_output", "call_id": item.call_id, "output": "Edited"}]
    for way in ({"input": result, "previous_response_id": final.id}, {"input": [*user("Hi"), item, *result]}):
        later = sdk.responses.create(model="m", tools=[EDIT], max_output_tokens=1, **way)
        written = json.dumps({"name": "edit", "arguments": {"input": LINES}}, ensure_ascii=False)
        assert last_prompt(engine, requests).endswith(f"<tool_call>{written}</tool_call>][tool:Edited]")
        _, listed_call, listed_result = sdk.responses.input_items.list(later.id, order="asc")
        assert (listed_call.input, listed_result.type) == (LINES, "custom_tool_call_output")


def test_a_custom_call_that_is_cut_short_is_incomplete(served):
    engine, _, sdk = served
    script(engine, call("note", input="~" * 200))
    tools = [{"type": "custom", "name": "note", "format": {"type": "text"}}]
    [item] = sdk.responses.create(model="m", input="Hi", tools=tools, max_output_tokens=100).output
    assert (item.status, set(item.input)) == ("incomplete", {"~"})


@pytest.mark.parametrize("stream", [False, True])
def test_hosted_tools_are_left_out_and_named(served, stream):
    engine, client, _ = served
    requests = record_requests(script(engine, "Hello"))
    tools = [SEARCH, WEATHER, {"type": "tool_search", "parameters": CITY}, {"type": "new,\r\ntool"}, SEARCH]
    reply = client.post("/v1/responses", json={"input": "Hi", "tools": tools, "stream": stream})
    assert (reply.status_code, reply.headers[IGNORED]) == (200, "web_search,tool_search,new%2C%0D%0Atool")
    assert list(offered_in(last_prompt(engine, requests))) == ["weather"]
    assert IGNORED not in client.post("/v1/responses", json={"input": "Hi", "tools": [WEATHER]}).headers


def message(role, *texts):
    parts = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "id": "msg_0-1", "role": role, "content": parts}


def test_a_request_in_the_shape_of_codexs(served):
    engine, client, sdk = served
    requests = record_requests(script(engine, call("edit", input=LINES)))
    found = {"type": "tool_search_output", "call_id": "s", "execution": "client", "status": "completed"}
    items = [
        {
            "type": "additional_tools",
            "role": "developer",
            "tools": [SKY | {"name": "functions", "tools": [EDIT]}],
        },
        message("developer", "Be careful", "Ask first"),
        message("user", "Fix it"),
        {"type": "reasoning", "summary": [], "content": None, "encrypted_content": "AAAA"},
        {"type": "web_search_call", "status": "completed", "action": {"type": "search", "query": "fix"}},
        {"type": "tool_search_call", "call_id": "s", "execution": "client", "arguments": {"query": "sky"}},
        found | {"tools": [SKY | {"tools": [WEATHER | {"defer_loading": True}]}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "c", "namespace": "sky", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": message("user", "1 s", "rain")["content"]},
        message("developer", "Go on"),
        {"type": "agent_message", "author": "/scout", "content": message("user", "Done")["content"]},
    ]
    body = {
        "model": "m",
        "input": items,
        "tools": [SEARCH],
        "tool_choice": "auto",
        "parallel_tool_calls": False,
        "reasoning": {"effort": "low", "summary": "auto", "context": "all_turns"},
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "thread",
        "client_metadata": {"turn_id": "1"},
        "store": False,
        "stream": True,
    }
    *_, done, completed = events_in(client.post("/v1/responses", json=body).raise_for_status().text)
    assert completed["type"] == "response.completed"
    assert [done["item"][key] for key in ("namespace", "name", "input")] == ["functions", "edit", LINES]
    prompt = last_prompt(engine, requests)
    assert list(offered_in(prompt)) == ["edit", "sky__weather"]
    assert prompt.endswith(
        "[system:Be careful\nAsk first][user:Fix it]"
        '[assistant:<think>Hm</think><tool_call>{"name": "sky__weather", "arguments": {}}</tool_call>]'
        "[tool:1 s\nrain][system:Go on][user:Message from /scout:\nDone]"
    )

    conversation = sdk.conversations.create(items=items[:-1])
    listed = sdk.conversations.items.list(conversation.id, order="asc")
    assert [item.type for item in listed] == [item["type"] for item in items[:-1]]
    sdk.responses.create(model="m", input=items[-1:], conversation=conversation.id, max_output_tokens=1)
    assert last_prompt(engine, requests) == prompt


def grammar_tool(syntax, definition):
    return EDIT | {"format": {"type": "grammar", "syntax": syntax, "definition": definition}}


MANY = [WEATHER | {"name": f"tool{number}"} for number in range(limits.TOOLS)]


@pytest.mark.parametrize(
    ("tools", "choice", "param", "cause"),
    [
        ([SEARCH], "required", "tool_choice", "hosted tool 'web_search'"),
        ([SEARCH, WEATHER], {"type": "web_search"}, "tool_choice", "hosted tool 'web_search'"),
        ([WEATHER], {"type": "mcp", "name": "weather"}, "tool_choice", "hosted tool 'mcp'"),
        ([SEARCH, WEATHER], allowed("required", SEARCH), "tool_choice", "hosted tool 'web_search'"),
        ([SKY, SEA], {"type": "function", "name": "weather"}, "tool_choice", "Several namespaces"),
        ([SKY], {"type": "function", "name": "weather", "namespace": "sea"}, "tool_choice", "not among"),
        ([WEATHER], {"type": "function"}, "tool_choice.name", "required"),
        ([WEATHER], {"type": "allowed_tools", "mode": "auto"}, "tool_choice.tools", "required"),
        ([WEATHER | {"type": "funtcion"}], None, "tools[0].type", "'funtcion'"),
        ([SKY | {"tools": [SEA]}], None, "tools[0].tools[0].type", "'namespace'"),
        ([SKY | {"tools": None}], None, "tools[0].tools", "required"),
        ([SKY, SKY], None, "tools", "Two tools"),
        ([SKY | {"tools": MANY}, WEATHER], None, "tools", "more than 512"),
        ([grammar_tool("ebnf", "a")], None, "tools[0].format.syntax", "ebnf"),
        ([grammar_tool("lark", " ")], None, "tools[0].format.definition", "empty"),
        ([grammar_tool("regex", "a\\")], None, "tools[0].format.definition", "lone backslash"),
    ],
)
def test_faulty_tools_are_named(client, tools, choice, param, cause):
    refused = client.post("/v1/responses", json={"input": "Hi", "tools": tools, "tool_choice": choice})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, param)
    assert cause in refused.json()["error"]["message"]


def test_a_faulty_tool_is_not_stored(client):
    items = [{"type": "additional_tools", "tools": [{"type": "function"}]}]
    refused = client.post("/v1/conversations", json={"items": items})
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "items[0].tools[0].name")
