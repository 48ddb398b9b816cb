"""The page loses nothing: chats, versions, drafts and settings, across reloads and tabs."""

import json
from pathlib import Path

import pytest
from playwright.sync_api import expect

from tests.support.browser import (
    another_tab,
    ask,
    box,
    change_settings,
    click,
    expect_messages,
    page_of,
    send,
    wait_for_answer,
)
from tests.support.puppets import Gate, script
from tests.support.serving import eventually

FORMAT_1 = json.loads(Path(__file__).with_name("storage_format_1.json").read_text())


def expect_chats(page, titles):
    expect(page.get_by_role("navigation").get_by_role("link")).to_have_text(titles)


def storing_once(entries):
    """A script that fills the storage before the first load."""
    return f"if (location.host && !localStorage.length) Object.assign(localStorage, {json.dumps(entries)})"


def test_chats_are_listed_reopened_and_deleted(page):
    ask(page, "first")
    click(page, "New chat")
    page.reload()
    expect_messages(page, [])
    ask(page, "second")
    page.get_by_role("link", name="first").click()
    expect_messages(page, ["first"])
    page.reload()
    expect_messages(page, ["first"])
    expect_chats(page, ["second", "first"])

    click(page, "Delete chat")
    expect_chats(page, ["second"])
    click(page, "Undo")
    expect(page.locator(".answer")).to_have_text("one two three")
    click(page, "Delete chat")
    assert '"first"' not in "".join(page.evaluate("Object.values(localStorage)"))


def test_two_tabs_keep_each_others_chats_settings_and_drafts(page, server):
    ask(page, "shared")
    tab = another_tab(page)
    ask(tab, "from the tab")
    expect(page.locator(".answer")).to_have_text(["one two three"] * 2)
    click(tab, "New chat")
    ask(tab, "its own")
    ask(page, "from the page")
    change_settings(page, {"Seed": "3"})
    change_settings(tab, {"Top k": "7"})
    box(page).fill("one draft")
    box(tab).fill("another")

    for each, messages, draft in [
        (page, ["shared", "from the tab", "from the page"], "one draft"),
        (tab, ["its own"], "another"),
    ]:
        expect_chats(each, ["shared", "its own"])
        each.reload()
        expect_messages(each, messages)
        expect(box(each)).to_have_value(draft)
        ask(each, "again")
        assert (server.requests[-1].sampling.seed, server.requests[-1].sampling.top_k) == (3, 7)
        if each is page:
            assert "from the tab" in server.last_prompt()


def test_a_chat_that_is_deleted_in_another_tab_stays_deleted(page, server):
    script(server.engine, "word " * 200)
    gate = Gate(server.engine)
    send(page, "doomed")
    gate.let(5)
    expect(page.locator(".answer")).to_contain_text("w")
    click(another_tab(page), "Delete chat")
    expect_chats(page, [])
    gate.let()
    wait_for_answer(page)
    assert [key for key in page.evaluate("Object.keys(localStorage)") if "turn" in key] == []


def test_what_the_first_release_stored_opens_whole(browser, server):
    with page_of(browser, server, storing_once(FORMAT_1)) as page:
        for _ in range(2):
            expect_chats(page, ["What is a fox?"])
            expect_messages(page, ["What is a fox?", "And a 🦊?"])
            expect(page.get_by_label("Tokens;")).to_have_text(["A small wild dog.", "The"])
            expect(page.locator(".facts").first).to_contain_text("tok/s")
            expect(page.locator(".facts").last).to_have_text("stopped")
            expect(page.locator("details").first).to_contain_text("Hm")
            page.reload()
        ask(page, "next")
        assert all(text in server.last_prompt() for text in ("Be brief.", "A small wild dog.", "next"))
        assert server.requests[-1].sampling.temperature == 0.5


@pytest.mark.parametrize(
    "damage",
    [
        storing_once(
            {"rushlight.turn.a": "{", "rushlight.turn.b": '{"id": "b"}', "rushlight.chat": "[null, 1]"}
        ),
        storing_once({"rushlight.settings": '{"temperature": "9", "stop": 4}'}),
        "Object.defineProperty(window, 'localStorage', {get() { throw new Error('blocked') }})",
    ],
    ids=["turns", "settings", "blocked"],
)
def test_it_works_with_damaged_or_blocked_storage(browser, server, damage):
    with page_of(browser, server, damage) as page:
        ask(page, "Hi")
        expect(page.locator(".answer")).to_have_text("one two three")


def test_full_storage_is_reported(page):
    page.evaluate("""() => {
        for (let size = 1 << 22, name = 0; size; ) {
            try { localStorage.setItem(name++, "x".repeat(size)) } catch { size >>= 1 }
        }
    }""")
    ask(page, "Hi")
    expect(page.get_by_role("alert")).to_contain_text("this chat is not saved")


def test_an_open_edit_survives_settings_a_send_and_a_reload(page):
    ask(page, "first")
    click(page, "Edit")
    editor = page.get_by_role("textbox", name="Edited text")
    editor.fill("half an edit")
    for disturb in (lambda: change_settings(page, {"Seed": "1"}), lambda: ask(page, "second"), page.reload):
        disturb()
        expect(editor).to_have_value("half an edit")
    click(page, "Cancel")
    page.reload()
    expect(editor).to_have_count(0)


def test_an_unanswered_message_and_a_running_reply_survive_a_new_chat(page, server):
    page.context.set_offline(True)
    send(page, "unanswered")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    click(page, "New chat")
    page.context.set_offline(False)
    gate = Gate(server.engine)
    send(page, "running")
    page.get_by_role("link", name="unanswered").click()
    gate.let()
    click(page, "Answer")
    for title in ("unanswered", "running"):
        page.get_by_role("link", name=title).click()
        expect_messages(page, [title])
        expect(page.locator(".answer")).to_have_text("one two three")


def test_a_reply_is_replaced_only_once_the_new_one_starts_and_stays_reachable(page, server):
    ask(page, "first")
    ask(page, "second")
    page.context.set_offline(True)
    page.get_by_role("button", name="Regenerate").first.click()
    click(page, "Try again")
    expect(page.get_by_role("alert")).to_contain_text("cannot be reached")
    expect_messages(page, ["first", "second"])

    page.context.set_offline(False)
    gate = Gate(script(server.engine, "anew"))
    click(page, "Try again")
    eventually(lambda: page.title() and len(server.requests) == 3)
    expect_messages(page, ["first", "second"])
    gate.let()
    expect(page.locator(".answer")).to_have_text(["anew"])
    wait_for_answer(page)

    page.reload()
    expect(page.locator(".versions:visible")).to_have_text("‹2 / 2›")
    click(page, "Earlier version")
    expect_messages(page, ["first", "second"])


def test_an_edit_that_fails_stays_open_and_the_original_stays_reachable(page, server):
    ask(page, "first")
    click(page, "Edit")
    editor = page.get_by_role("textbox", name="Edited text")
    editor.fill("~" * 3000)
    click(page, "Save and send")
    expect(page.get_by_role("alert")).to_contain_text("longer than the model can read")
    expect(editor).to_have_value("~" * 3000)
    editor.fill("second")
    editor.press("Enter")
    expect_messages(page, ["second"])
    assert "first" not in server.last_prompt()
    click(page, "Earlier version")
    expect(page.locator(".bubble")).to_be_visible()
    expect_messages(page, ["first"])


def test_a_refused_message_goes_back_into_the_box(page, server):
    ask(page, "first")
    send(page, "~" * 3000)
    expect(page.get_by_role("alert")).to_contain_text("Shorten your message")
    expect(box(page)).to_have_value("~" * 3000)
    ask(page, "short")
    expect_messages(page, ["first", "short"])
    assert "~" not in server.last_prompt()
