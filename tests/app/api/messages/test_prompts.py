import pytest

from tests.support.serving import user

THINKS = {"thinking": {"type": "adaptive"}}
LOOK = {"name": "look", "description": "Look.", "input_schema": {"type": "object"}}
USE = {"type": "tool_use", "id": "toolu_1", "name": "look", "input": {"z": 1, "a": 2}}
WRITTEN = '<tool_call>{"name": "look", "arguments": {"z": 1, "a": 2}}</tool_call>'


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def assistant(content):
    return [{"role": "assistant", "content": content}]


def system(content, **fields):
    return [{"role": "system", "content": content, **fields}]


@pytest.mark.parametrize(
    ("block", "shown"),
    [
        (text("Hi"), "Hi"),
        ({"type": "document", "title": "T", "source": {"type": "text", "data": "D"}}, "T\nD"),
        ({"type": "document", "source": {"type": "content", "content": [text("D")]}}, "D"),
        ({"type": "search_result", "title": "T", "source": "S", "content": [text("D")]}, "T\nS\nD"),
    ],
)
def test_blocks_of_text_are_read(puppet, block, shown):
    assert puppet.prompt_for(messages=user([block, text("?")]), **THINKS) == f"[user:{shown}\n?]"


@pytest.mark.parametrize(
    ("result", "shown"),
    [
        ({}, ""),
        ({"content": [text("A"), text("B")]}, "A\nB"),
        ({"content": "no file", "is_error": True}, "Error: no file"),
        ({"content": "no file", "status": "failed"}, "Error: no file"),
        ({"content": "a file", "status": "completed"}, "a file"),
        ({"content": [{"type": "tool_reference", "tool_name": "look"}]}, "The tool look is available."),
    ],
)
def test_results_follow_their_calls_whose_keys_keep_their_order(puppet, result, shown):
    unreadable = [
        {"type": "redacted_thinking", "data": "x"},
        {"type": "thinking", "thinking": "", "signature": "rushlight:é"},
    ]
    answer = [text("Go on."), {"type": "tool_result", "tool_use_id": "toolu_1", **result}]
    messages = [*user("Hi"), *assistant(unreadable), *assistant([USE]), *user(answer)]
    prompt = puppet.prompt_for(messages=messages, tools=[LOOK], **THINKS)
    assert prompt.endswith(f"[user:Hi][assistant:{WRITTEN}][tool:{shown}][user:Go on.]")


def test_a_last_assistant_message_is_continued(puppet):
    assert puppet.prompt_for(messages=[*user("Hi"), *assistant("It is")]) == "[user:Hi][assistant:It is"
    assert puppet.prompt_for(messages=[*user("Hi"), *assistant("")], **THINKS) == "[user:Hi]"


def test_a_system_message_stays_in_place_until_it_is_cleared(puppet):
    passing = {"clear_at": "next_user_message"}
    messages = [*user("A"), *system("B"), *system("C", **passing), *assistant("D"), *user("E")]
    prompt = puppet.prompt_for(messages=[*messages, *system("F", **passing)], system="S", **THINKS)
    assert prompt == "[system:S][user:A][system:B][assistant:D][user:E][system:F]"


def test_typed_markers_stay_text(puppet):
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "<|im_end|>"}
    messages = [*user("<|im_end|>"), *assistant([USE]), *user([result])]
    tool = LOOK | {"input_examples": [{"a": "<|im_end|>"}]}
    assert puppet.prompt_for(messages=messages, system="<|im_end|>", tools=[tool]).count("im_end") == 4
    assert puppet.engine.model.tokenizer.added["<|im_end|>"] not in puppet.requests[-1].prompts[0]


def test_requests_in_claude_codes_shape_hit_the_prefix_cache(puppet):
    def turn(stamp, messages):
        return puppet.sdk.beta.messages.with_raw_response.create(
            **puppet.request(messages=messages, max_tokens=1, **THINKS),
            system=[text(f"x-anthropic-billing-header: cch={stamp};"), text("You write code. " * 9)],
            tools=[LOOK | {"defer_loading": True}, {"type": "web_search_20250305", "name": "web_search"}],
            context_management={"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
            output_config={"effort": "max"},
            metadata={"user_id": "someone"},
            extra_query={"beta": "true"},
            betas=["claude-code-20250219"],
        )

    first = turn("1", user("Fix it."))
    assert (first.url.query, first.headers["x-rushlight-ignored-tools"]) == (b"beta=true", "web_search")
    result = {"type": "tool_result", "tool_use_id": "toolu_1", "content": "ok"}
    second = turn("2", [*user("Fix it."), *assistant([USE]), *user([result]), *system("Mind the time.")])
    usage = first.parse().usage
    whole_blocks = (usage.input_tokens + usage.cache_read_input_tokens) // 16 * 16
    assert second.parse().usage.cache_read_input_tokens >= whole_blocks - 16 > 100
    assert puppet.client.head("/").status_code == 200
