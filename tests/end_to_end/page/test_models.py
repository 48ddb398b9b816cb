"""Choosing and comparing models, plain completions, the exact prompt, and a server that restarts."""

from playwright.sync_api import expect

from tests.support.adapters import save_adapter
from tests.support.browser import ask, box, change_settings, click, page_of
from tests.support.encoders import save_embedder
from tests.support.models import engine_for, random_model, save_model
from tests.support.programs import free_port
from tests.support.puppets import script
from tests.support.serving import serving, serving_models

SHORT = {"Temperature": "0", "Max tokens": "6"}


def sent_bodies(page):
    bodies = []
    page.on("request", lambda request: "completions" in request.url and bodies.append(request.post_data_json))
    return bodies


def test_a_model_is_picked_and_two_answer_side_by_side(browser, tiny, tmp_path):
    save_adapter(tmp_path / "tuned", tiny)
    other = save_model(tmp_path / "other", random_model(max_position_embeddings=512))
    line = [tiny, tmp_path / "tuned", save_embedder(tmp_path / "embedder"), other]
    with serving_models(*line) as client, page_of(browser, client) as page:
        picker, bodies = page.get_by_label("Model", exact=True), sent_bodies(page)
        expect(picker.get_by_role("option")).to_have_text(["tiny", "tuned", "other"])
        change_settings(page, SHORT)
        picker.select_option("other")
        expect(page.get_by_role("banner")).to_contain_text("loads on first use")
        page.get_by_label("Compare with").select_option("tuned")
        ask(page, "Hi")
        expect(page.get_by_role("banner")).to_contain_text("512 tokens of context")
        expect(page.locator(".reply .model")).to_have_text(["other", "tuned"])
        left, right = (each.bounding_box() for each in page.get_by_label("Reply").all())
        assert (left["y"], left["x"] + left["width"] < right["x"]) == (right["y"], True)

        page.reload()
        ask(page, "More")
        earlier = {body["model"]: body["messages"][1]["content"] for body in bodies[2:]}
        assert earlier == {name: client.text("Hi", model=name, max_tokens=6) for name in ("other", "tuned")}
        assert earlier["other"] != earlier["tuned"]


def test_a_plain_completion_has_no_template_and_no_markdown(page, server):
    script(server.engine, " # a 🦊 *b*")
    page.get_by_label("Plain completion").check()
    ask(page, "Once upon ")
    assert (server.last_prompt(), page.locator(".answer").text_content()) == ("Once upon ", " # a 🦊 *b*")
    assert server.requests[-1].sampling.max_tokens == 256
    click(page, "Continue")
    expect(box(page)).to_have_value("Once upon  # a 🦊 *b*")

    click(page, "Settings")
    page.get_by_role("switch", name="Shade").check()
    click(page, "Done")
    ask(page, "Alone")
    expect(page.locator(".token", has_text="🦊")).to_have_count(1)
    page.get_by_label("Plain completion").uncheck()
    ask(page, "Hello")
    assert "Alone" not in server.last_prompt()


def test_the_exact_prompt_is_the_one_that_the_engine_gets(page, server):
    def shown_prompt():
        click(page, "Exact prompt")
        text = page.get_by_role("dialog").locator("pre").text_content()
        click(page, "Close")
        return text

    change_settings(page, {"System prompt": "Be brief."})
    ask(page, "<b>a 🦊</b>")
    assert shown_prompt() == server.last_prompt()
    box(page).fill("a draft")
    beforehand = shown_prompt()
    ask(page, "a draft")
    assert beforehand == server.last_prompt()


def test_the_facts_follow_a_restart(browser, tiny):
    port = free_port()
    with serving(engine_for(tiny), port=port) as client:
        tab = page_of(browser, client)
        page = tab.__enter__()
        expect(page.get_by_role("banner")).to_contain_text("1,024 tokens")
    expect(page.get_by_role("banner")).to_contain_text("Not connected")
    with serving(engine_for(tiny, context=500), port=port, served_name=("renamed",), max_tokens=2):
        ask(page, "Hi")
        expect(page.get_by_role("banner")).to_contain_text("500 tokens")
        expect(page.get_by_role("heading", name="renamed")).to_be_visible()
    tab.__exit__(None, None, None)
