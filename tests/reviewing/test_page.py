"""The page in Chromium. Each test serves on its own port, and so has its own storage."""

import contextlib
import functools
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright
from review_support import MARKUP, find_entry, save_caption, serve_session

from cutline.reviewing.drafts import Draft

DEVICES = {
    "desktop": {"viewport": {"width": 1000, "height": 600}},
    "phone": {"viewport": {"width": 360, "height": 680}, "is_mobile": True, "has_touch": True},
}
TIMEOUT_MS = 30_000


@pytest.fixture(scope="module")
def get_page():
    """Return a function that gives the shared page of a device, since a new one starts slowly."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("no Chromium")
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu"])
        yield functools.cache(lambda device: browser.new_page(**DEVICES[device]))


@pytest.fixture
def open_page(get_page):
    """Return a function that opens a URL, or serves a session, and starts a task."""
    errors = []

    def record_error(error):
        errors.append(error)

    with contextlib.ExitStack() as cleanup:

        def start_task(target, rater="Ana", mode="correct", device="desktop"):
            is_url = isinstance(target, str)
            url = target if is_url else cleanup.enter_context(serve_session(target))
            (page := get_page(device)).on("pageerror", record_error)
            cleanup.callback(page.remove_listener, "pageerror", record_error)
            cleanup.callback(page.goto, "about:blank")
            page.goto(url)
            page.locator("#mode").evaluate("(select, mode) => select.value = mode", mode)
            page.fill("#rater", rater)
            page.keyboard.press("Enter")
            wait_for_input(page)
            return page

        yield start_task
    assert not errors


def wait_for_input(page):
    page.wait_for_function("() => document.querySelector('#single[aria-busy=false]')", polling=50)


def press_key(page, key):
    page.keyboard.press(key)
    wait_for_input(page)


def tap_button(page, name):
    page.get_by_role("button", name=name, exact=True).tap()
    wait_for_input(page)


def assert_fits_width(page):
    assert page.evaluate("document.documentElement.scrollWidth") <= page.viewport_size["width"]


def test_caption_is_stored_as_the_page_shows_it(workspace, open_page):
    page = open_page(workspace.open_session("bad"))
    page.fill("#correction", "one")
    page.keyboard.press("Shift+Enter")
    page.keyboard.type("two")
    page.keyboard.insert_text("\r\n5\xa0cm  wide")
    press_key(page, "Enter")
    assert workspace.read_answers("file_name", "value") == [("7.jpg", "one\ntwo\n5\xa0cm  wide")]
    assert page.input_value("#correction") == MARKUP
    assert page.locator("#other-captions li").all_inner_texts() == ["a goat in a field"]
    assert page.locator("img").evaluate("image => image.decode().then(() => image.naturalWidth)")


def test_repeated_input_answers_one_question(workspace, open_page):
    page = open_page(workspace.open_session("bad", "good"))

    def press_twice(key):
        """Press again as soon as the next question is shown. No round trip can delay that."""
        page.evaluate(
            """key => new Promise(resolve => {
                const press = () => document.activeElement.dispatchEvent(
                    new KeyboardEvent("keydown", {key, bubbles: true, cancelable: true}));
                const observer = new MutationObserver(() => {
                    observer.disconnect();
                    setTimeout(() => resolve(press()));
                });
                observer.observe(document.getElementById("image"), {attributeFilter: ["src"]});
                press();
            })""",
            key,
        )
        wait_for_input(page)

    press_twice("Enter")
    page.select_option("#mode", "rate")
    expect(page.locator("#status")).to_have_text("15 left")
    press_twice("4")
    page.locator("#choices button").first.click()
    expect(page.locator("#status")).to_have_text("13 left")
    page.mouse.down(click_count=2)  # the second click of a slow double click
    page.mouse.up(click_count=2)
    wait_for_input(page)
    assert workspace.read_answers("value") == [("a duck in a wood",), (4,), (1,)]


def test_answer_belongs_to_the_name_on_the_page_and_to_the_displayed_order(workspace, open_page):
    page = open_page(workspace.open_session("bad", "good"), mode="compare")
    assert "good" not in page.content()
    press_key(page, "0")
    displayed = page.locator("#choices span").all_inner_texts()[::2]
    page.fill("#rater", "Bo ")
    page.locator("#choices button").first.click()
    wait_for_input(page)
    first, second = workspace.read_answers("rater", "value", "captions")
    assert (first[:2], second) == (("ana", 0), ("bo", 1, tuple(displayed)))
    assert MARKUP in displayed
    page.fill("#rater", "")
    page.locator("#choices button").last.click()
    expect(page.locator("#error")).to_have_text("Enter your name first.")


def test_caption_in_a_closed_tab_is_outstanding_and_can_be_taken_over(workspace, open_page):
    session = workspace.open_session("good")
    for index in range(6):
        save_caption(session, f"{index}.jpg")
    first_page = open_page(session, "Bo", device="phone")
    page = open_page(first_page.url, "Cy")
    first_page.goto("about:blank")
    press_key(page, "Enter")
    expect(page.locator("#finished p")).to_have_text("1 caption is still outstanding, with bo.")
    page.click("#take-over")
    wait_for_input(page)
    press_key(page, "Enter")
    expect(page.locator("#finished p")).to_have_text("All done.")
    assert workspace.read_answers("file_name", "rater")[6:] == [("6.jpg", "cy"), ("7.jpg", "cy")]


def test_history_and_unsaved_text_survive_navigation_and_a_reload_on_a_phone(workspace, open_page):
    session = workspace.open_session("good")
    for index in (7, 6, 5):
        save_caption(session, f"{index}.jpg", f"answer {index}")
    page = open_page(session, device="phone")
    caption = page.locator("#correction")
    caption.fill("half a thought")
    for _ in range(3):
        tap_button(page, "Back")
    expect(caption).to_have_value("answer 7")
    caption.fill("fixed")
    tap_button(page, "Save")
    expect(caption).to_have_value("answer 6")
    page.reload()
    expect(caption).to_have_value("answer 6")
    wait_for_input(page)
    tap_button(page, "Back")
    expect(caption).to_have_value("fixed")
    tap_button(page, "1 unsaved edit")
    expect(caption).to_have_value("half a thought")
    tap_button(page, "Skip")
    expect(caption).to_have_value("a fish in a wood")
    expect(page.locator("#save")).to_be_in_viewport(ratio=1)
    assert_fits_width(page)
    tap_button(page, "Grid")
    expect(page.locator(".card")).to_have_count(8)
    assert_fits_width(page)


def test_text_survives_a_restart_and_a_conflict(workspace, open_page):
    with serve_session(workspace.open_session("good")) as url:
        page = open_page(url)
    page.fill("#correction", "a mallard")
    press_key(page, "Enter")
    expect(page.locator("#error")).to_contain_text("not responding")
    save_caption(session := workspace.open_session("good"), "7.jpg", "a drake", rater="bo")
    with serve_session(session, port=int(url.rstrip("/").rpartition(":")[2])):
        press_key(page, "Enter")
        expect(page.locator("#error")).to_contain_text("bo changed this caption to “a drake”")
        press_key(page, "Enter")
    assert workspace.read_answers("rater", "value") == [("bo", "a drake"), ("ana", "a mallard")]


def test_newer_draft_is_offered_and_does_not_replace_the_text(workspace, open_page):
    page = open_page(session := workspace.open_session("good"))
    draft = Draft("a newer draft", generation=1)
    session.corrections.set_drafts([(find_entry(session, "7.jpg"), draft)])
    expect(page.locator("#other-drafts span")).to_have_text([draft.caption])
    assert page.input_value("#correction") == "a duck in a wood"
    page.get_by_role("button", name="Use").click()
    press_key(page, "Enter")
    assert workspace.read_answers("captions", "value") == [((draft.caption,), draft.caption)]


def test_link_without_its_key_gets_a_plain_message(workspace, open_page):
    with serve_session(workspace.open_session("good"), api_key="secret") as url:
        page = open_page(url)
        expect(page.locator("#error")).to_contain_text("Use the whole link")
        page.goto(url + "#secret")
        page.reload()
        expect(page.locator("#correction")).to_have_value("a duck in a wood")


def test_loop_from_drafts_to_export(workspace, worker, open_page):
    worker.may_proceed.clear()
    worker.review_reasons = {"2.jpg": ["contradicts_column: side"]}
    page = open_page(workspace.open_drafting_session())
    name = page.inner_text("#entry-name")
    expect(page.locator("#correction")).to_have_value("")
    worker.may_proceed.set()
    expect(page.locator("#correction")).to_have_value(f"first draft of {name}")
    wait_for_input(page)
    press_key(page, "Enter")
    expect(page.locator("#acceptance")).to_contain_text("100% accepted unchanged (1 of the last 1")

    press_key(page, "Escape")
    cards = page.locator(".card")
    page.select_option("[name=flag]", "any")
    expect(cards).to_have_count(1)
    page.select_option("[name=flag]", "")
    page.select_option("[name=column]", "side")
    page.fill("[name=value]", "R")
    expect(cards).to_have_count(4)
    page.click("#open-replace")
    page.fill("[name=find]", "first")
    page.fill("[name=replace]", MARKUP)
    expect(page.locator("#replace-preview ins")).to_have_text([MARKUP] * 4)
    page.click("#apply-replacement")
    expect(cards.filter(has_text=MARKUP)).to_have_count(4)
    page.click("#undo")
    expect(cards.filter(has_text="first draft")).to_have_count(4)

    page.select_option("[name=column]", "")
    page.select_option("[name=status]", "unreviewed")
    expect(cards).to_have_count(7)
    wait_for_input(page)
    cards.first.locator("button").focus()
    for key in ["Space", "ArrowRight"] * 4:
        page.keyboard.press(key)
    press_key(page, "Control+Enter")
    expect(cards).to_have_count(3)
    page.click("#retrain")
    expect(page.locator("#activity")).to_have_text("Retrained on 5 images.")
    page.fill("[name=query]", "retrained")
    expect(cards.filter(has_text="retrained")).to_have_count(3)
    cards.first.locator("button").click()
    wait_for_input(page)
    page.fill("#correction", "my own words")
    press_key(page, "Enter")
    expect(cards).to_have_count(2)

    page.click("#open-export")
    page.check("#include-drafts")
    page.click("#export")
    expect(page.locator("#export-result")).to_have_text("Written: 1 human, 5 confirmed, 2 machine.")
    assert ("my own words", "human") in workspace.read_output().values()
