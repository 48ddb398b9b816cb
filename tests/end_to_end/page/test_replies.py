"""The chat page, in headless Chromium, against a real server."""

import re
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.support.models import engine_for
from tests.support.programs import need
from tests.support.puppets import Gate, last_prompt, record_requests, script
from tests.support.serving import eventually, serving

QUIET = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
HOSTILE = '<img src=x onerror="document.title=1"><script>document.title=1</script>'
expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser():
    need("chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET)


@contextmanager
def page_of(browser, client, **options):
    """Any script error, policy violation or outside request fails the test."""
    faults = []
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", lambda said: "Content Security" in said.text and faults.append(said.text))
        page.on("request", lambda request: request.url.startswith(client.url) or faults.append(request.url))
        page.goto(client.url)
        yield page
    assert faults == []


def send(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")


def click(page, name):
    page.get_by_role("button", name=name, exact=True).last.click()


def test_a_real_chat_survives_a_reload(browser, real):
    with page_of(browser, real) as page:
        expect(page.get_by_role("banner")).to_contain_text("135M parameters · 8,192 tokens of context · int8")
        click(page, "Settings")
        page.get_by_label("Temperature").fill("0")
        click(page, "Done")
        send(page, "What is the capital of France?")
        for _ in range(2):
            expect(page.locator(".answer")).to_contain_text("Paris")
            expect(page.get_by_label("Reply")).to_contain_text(
                re.compile(r"ms to first token · [\d.]+ tok/s · \d+ cached")
            )
            page.reload()
        click(page, "New chat")
        page.reload()
        expect(page.get_by_role("article")).to_have_count(0)


def test_waiting_streaming_stopping_regenerating_editing_and_copying(browser, tiny):
    engine = script(engine_for(tiny, draft_tokens=0), "one two three")
    requests, gate = record_requests(engine), Gate(engine)
    with serving(engine) as client, page_of(browser, client) as page:
        send(page, "first")
        expect(page.get_by_text("Reading…")).to_be_visible()
        gate.let(3)
        expect(page.locator(".answer")).to_contain_text("on")
        click(page, "Stop")
        expect(page.get_by_label("Reply")).to_contain_text("stopped")
        eventually(lambda: client.metric("requests_total", outcome="cancelled") == 1)
        gate.let()
        click(page, "Regenerate")
        expect(page.get_by_label("Reply")).to_contain_text("tok/s")
        click(page, "Copy")
        assert page.evaluate("navigator.clipboard.readText()") == "one two three"

        click(page, "Edit")
        page.get_by_label("Edited text").fill("second")
        page.keyboard.press("Enter")
        eventually(lambda: page.title() and client.metric("requests_total", outcome="completed") == 2)
        expect(page.get_by_role("article")).to_have_count(2)
        assert ("second" in last_prompt(engine, requests), "first" in last_prompt(engine, requests)) == (
            True,
            False,
        )


def test_markdown_is_rendered_and_nothing_else_becomes_markup(browser, tiny):
    reply = (
        f"<think>Hm</think># Title\n{HOSTILE} **bold *both* too** `<b>` snake_case_name 2 * 3 * 4\n"
        "[bad](javascript:alert(1)) ![good](https://example.org/a)\n\n3. a\n   - b\n4. c\n\n> quoted\n\n"
        "| x | y |\n|---|---|\n| 1 | 2 |\n\n```html\n<i>\n\n**code**"
    )
    with serving(script(engine_for(tiny), reply)) as client, page_of(browser, client) as page:
        send(page, HOSTILE)
        expect(page.get_by_label("Reply")).to_contain_text("tok/s")
        expected = {
            "h3": "Title", "strong > em": "both", "p > code": "<b>", "a": "good", "ol[start='3'] ul": "b",
            "blockquote": "quoted", "td:last-child": "2", "pre": "<i>\n\n**code**",
        }  # fmt: skip
        assert {key: page.locator(f".answer {key}").text_content() for key in expected} == expected
        expect(page.locator(".answer")).to_contain_text(
            f"{HOSTILE} bold both too <b> snake_case_name 2 * 3 * 4"
        )
        expect(page.locator("article :is(img, script, b, i)")).to_have_count(0)
        expect(page.get_by_text("Hm", exact=True)).to_be_hidden()
        page.get_by_text("Reasoning", exact=True).click()
        expect(page.get_by_text("Hm", exact=True)).to_be_visible()
        assert "default-src 'none'" in client.get("/").headers["content-security-policy"]


def test_settings_start_from_the_servers_and_tokens_are_shaded_on_a_phone(browser, tiny):
    engine = script(engine_for(tiny), "a 🦊 " + "x" * 90)
    requests = record_requests(engine)
    phone = {"viewport": {"width": 340, "height": 640}, "color_scheme": "dark"}
    with (
        serving(engine, top_k=7, system_prompt="Theirs") as client,
        page_of(browser, client, **phone) as page,
    ):
        click(page, "Settings")
        expect(page.get_by_label("Top k")).to_have_value("7")
        expect(page.get_by_label("System prompt")).to_have_value("Theirs")
        for label, value in {"System prompt": "Mine", "Seed": "3", "Logit bias": "9=-5"}.items():
            page.get_by_label(label).fill(value)
        page.get_by_role("switch", name="Shade").check()
        click(page, "Done")
        send(page, "Hi")
        expect(page.get_by_label("Reply")).to_contain_text("tok/s")
        sampling = requests[-1].sampling
        assert (
            sampling.top_k,
            sampling.seed,
            sampling.logit_bias,
            "Mine" in last_prompt(engine, requests),
        ) == (
            7,
            3,
            {9: -5},
            True,
        )
        expect(page.locator(".token", has_text="🦊")).to_have_count(1)
        page.get_by_label("Tokens;").press("ArrowRight")
        expect(page.locator(".alternatives")).to_contain_text('"a" 100.0% instead of')
        assert page.evaluate("[...document.querySelectorAll('body, main')].every(e => e.scrollWidth <= 340)")


def test_a_key_is_asked_for_errors_are_plain_and_reversed_words_read_forwards(browser, tiny):
    engine = script(engine_for(tiny), " colour a name Instruction:")
    with (
        serving(engine, api_key=("right",), chat_template="reversed-words") as client,
        page_of(browser, client) as page,
    ):
        page.get_by_label("API key").fill("ключ")
        page.keyboard.press("Escape")
        expect(page.get_by_role("alert")).to_contain_text("needs an API key")
        click(page, "Try again")
        for key in ("wrong", "right"):
            expect(page.get_by_text("That key was not accepted")).to_be_visible(visible=key == "right")
            page.get_by_label("API key").fill(key)
            click(page, "Connect")
        expect(page.get_by_role("heading", name="tiny")).to_be_visible()
        send(page, "blue")
        expect(page.get_by_label("Reply")).to_contain_text("tok/s")
        expect(page.locator(".answer")).to_have_text("name a colour")
        send(page, "~" * 3000)
        expect(page.get_by_role("alert")).to_contain_text("longer than the model can read")
        assert [client.get(path).status_code for path in ("/page/other.js", "/openapi.json")] == [401, 401]
