"""`relfeed explore` in Chromium."""

import csv
import os
import re
import shutil
import socket
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from relfeed_service.cli import main
from tests.servers import RELFEED, Process, find_executable, wait_until
from tests.tools.images.samples import write_noise_images

CHROMIUM_FLAGS = (
    "--disable-gpu --disable-quic --disable-background-networking --disable-component-update --disable-sync"
)
MARKUP_NAME = "<img src=x onerror=alert(1)>" + "w" * 150 + ".png"

expect.set_options(timeout=60_000)


class ExploreProcess(Process):
    def __init__(self, directory, *arguments):
        super().__init__(directory)
        self.command = [RELFEED, "explore", "--no-browser", *arguments]

    def start(self):
        directories = dict.fromkeys(("XDG_CACHE_HOME", "XDG_DATA_HOME", "TMPDIR"), str(self.directory))
        self.spawn_process(self.command, os.environ | directories)
        wait_until(lambda: "Ctrl-C" in self.log or self.process.poll() is not None, 120)
        assert self.process.poll() is None, self.log
        self.url = re.search(r"http://127\.0\.0\.1:\S+", self.log)[0]


@pytest.fixture(scope="module")
def digits_app(tmp_path_factory):
    with ExploreProcess(tmp_path_factory.mktemp("explore")) as app:
        yield app


@pytest.fixture
def image_directory(tmp_path):
    return write_noise_images(tmp_path / "images", MARKUP_NAME, *(f"{index:02}.png" for index in range(12)))


@pytest.fixture
def directory_app(tmp_path, image_directory):
    with ExploreProcess(tmp_path / "explore", image_directory, "--features", "descriptors") as app:
        yield app


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(
            executable_path=find_executable("chromium"), args=CHROMIUM_FLAGS.split()
        )


@pytest.fixture
def page(browser):
    """Fails its test on a script error, a content policy violation, an alert or an external request."""
    errors = []
    with browser.new_context(reduced_motion="reduce") as context:
        page = context.new_page()
        page.set_default_timeout(60_000)
        page.on("pageerror", lambda error: errors.append(error))
        page.on("dialog", lambda dialog: (errors.append(dialog), dialog.dismiss()))
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line))
        page.on(
            "request", lambda request: request.url.startswith("http://127.0.0.1:") or errors.append(request)
        )
        yield page
    assert not errors


def wait_until_idle(page):
    expect(page.locator("body")).to_have_attribute("aria-busy", "false")


def get_names(page, container_id):
    wait_until_idle(page)
    return page.locator(f"#{container_id} img").evaluate_all("images => images.map(image => image.alt)")


def expect_answer_counts(page, yes=0, no=0, skipped=0):
    wait_until_idle(page)
    assert page.locator("#answer-counts").inner_text() == f"{yes} yes · {no} no · {skipped} skipped"


def press_keys(page, keys):
    for key in keys:
        page.keyboard.press(key)


def open_start_page(page, app, name_filter=""):
    page.goto(app.url)
    page.get_by_label("Filter by file name").fill(name_filter)
    wait_until_idle(page)


def start_search(page, app, name):
    open_start_page(page, app, name)
    page.locator("#gallery .tile").first.click()
    expect(page.locator("#round")).to_have_text("Round 1")
    wait_until_idle(page)


def answer_round(page, relevant_prefix):
    """Answer the current questions with the keyboard, and return their labels."""
    is_relevant = {name: name.startswith(relevant_prefix) for name in get_names(page, "questions")}
    press_keys(page, ["y" if value else "n" for value in is_relevant.values()])
    return {name: "relevant" if value else "irrelevant" for name, value in is_relevant.items()}


def download_csv(page, link_name):
    with page.expect_download() as download:
        page.get_by_role("link", name=link_name).click()
    with Path(download.value.path()).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.reader(file))


def get_centre(locator):
    box = locator.bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def test_page_three_rounds_improve_matches_and_survive_undo_and_reload(page, digits_app):
    def count_nines():
        return sum(name.startswith("digit-9") for name in get_names(page, "results")[:48])

    start_search(page, digits_app, "digit-9/0037")
    initial_count, labels = count_nines(), {}
    for _ in range(3):
        questions = get_names(page, "questions")
        labels |= answer_round(page, "digit-9")
    expect(page.locator("#round")).to_have_text("Round 4")
    assert len(labels) == 18
    assert count_nines() > initial_count
    confirmed = [name for name, label in labels.items() if label == "relevant"]
    assert confirmed and get_names(page, "results")[: len(confirmed)] == confirmed

    page.keyboard.press("u")
    expect(page.locator("#round")).to_have_text("Round 3")
    del labels[questions[-1]]
    results = get_names(page, "results")
    page.reload()
    assert (get_names(page, "questions"), get_names(page, "results")) == (questions, results)
    expect(page.locator("[aria-current=true] img")).to_have_attribute("alt", questions[-1])
    assert dict(download_csv(page, "Export labels")) == {"file": "label", "digit-9/0037": "query", **labels}


def test_page_shows_probabilities_and_exports_likely_matches(page, digits_app):
    start_search(page, digits_app, "digit-3/0003")
    labels = {}
    for _ in range(3):
        labels |= answer_round(page, "digit-3")
    wait_until_idle(page)
    while not page.locator("#likely-end").count():
        page.locator("#more-results").click()
        wait_until_idle(page)
    confirmed_count, likely_count = map(int, re.findall(r"\d+", page.locator("#match-summary").inner_text()))
    assert confirmed_count == list(labels.values()).count("relevant")
    percentages = [
        int(text.strip("<%")) for text in page.locator(".probability:not(:empty)").all_inner_texts()
    ]
    assert percentages[likely_count - 1] >= 50 > percentages[likely_count]
    assert page.locator("#likely-end ~ .tile").count() == len(percentages) - likely_count

    _, _, *rows = download_csv(page, "Export matches")
    assert [row[0] for row in rows] == get_names(page, "results")[: confirmed_count + likely_count]
    assert [row[1] for row in rows] == ["confirmed"] * confirmed_count + ["likely"] * likely_count
    assert float(rows[-1][2]) == pytest.approx(percentages[likely_count - 1] / 100, abs=0.011)


def test_page_after_kill_lists_reopens_and_deletes_searches(page, directory_app, image_directory):
    start_search(page, directory_app, "03.png")
    page.locator("#file").set_input_files(image_directory / MARKUP_NAME)
    expect(page.locator("#query-name")).to_have_text(MARKUP_NAME)
    press_keys(page, "yns")
    answers, results = get_names(page, "answers"), get_names(page, "results")

    directory_app.kill()
    shutil.rmtree(directory_app.directory / "relfeed/labels")
    directory_app.start()
    open_start_page(page, directory_app)
    expect(page.locator("#saved-searches li")).to_have_count(2)
    page.get_by_role("link", name="3 answers").click()
    expect(page.locator("#query")).to_have_js_property("naturalWidth", 24)
    assert (get_names(page, "answers"), get_names(page, "results")) == (answers, results)
    page.keyboard.press("y")
    expect_answer_counts(page, yes=2, no=1, skipped=1)

    page.get_by_role("link", name="New search").click()
    for button_name, remaining_count in (("Cancel", 2), ("Delete search", 1)):
        page.get_by_label("Delete the search for 03.png", exact=True).click()
        page.get_by_role("button", name=button_name, exact=True).click()
        wait_until_idle(page)
        assert page.locator("#saved-searches li").count() == remaining_count
    expect(page.locator("#saved-searches .name")).to_have_text(MARKUP_NAME)


def test_page_with_descriptors_says_model_finds_more(page, directory_app, digits_app):
    start_search(page, directory_app, "03.png")
    expect(page.locator("#model-hint")).to_contain_text("A model would find more")
    open_start_page(page, digits_app)
    expect(page.locator("#model-hint")).to_be_hidden()


def test_double_click_on_start_image_creates_one_search(page, digits_app):
    open_start_page(page, digits_app, "digit-7/0007")
    page.mouse.dblclick(*get_centre(page.locator("#gallery .tile")), delay=100)
    expect(page.locator("#round")).to_have_text("Round 1")
    expect_answer_counts(page)
    open_start_page(page, digits_app)
    assert page.get_by_label("Delete the search for digit-7/0007").count() == 1


def test_double_click_on_match_only_opens_viewer(page, digits_app):
    start_search(page, digits_app, "digit-5/0005")
    url = page.url
    for button_name in ("Yes, like this", "No", "Search from this"):
        page.locator("#results .tile").first.click()
        centre = get_centre(page.locator("#viewer").get_by_role("button", name=button_name, exact=True))
        page.mouse.move(*centre)
        page.mouse.down(click_count=2)  # the second click of a double-click whose first opened the viewer
        page.mouse.up(click_count=2)
        expect_answer_counts(page)
        assert (page.url, page.locator("#viewer").is_visible()) == (url, True)
        page.keyboard.press("Escape")


def test_unwritable_label_file_shows_answer_and_warning(page, directory_app):
    start_search(page, directory_app, "03.png")
    labels_directory = directory_app.directory / "relfeed/labels"
    labels_directory.write_text("")
    page.keyboard.press("y")
    expect_answer_counts(page, yes=1)
    warning = f"Your answer is saved, but not its CSV copy in {labels_directory}: it is not a directory."
    expect(page.locator("#warning")).to_have_text(warning)
    labels_directory.unlink()
    page.keyboard.press("n")
    expect(page.locator("#warning")).to_be_hidden()
    assert len(next(labels_directory.iterdir()).read_text().splitlines()) == 4


def test_clear_older_answer_keeps_later_ones_and_is_undoable(page, digits_app):
    start_search(page, digits_app, "digit-1/0001")
    press_keys(page, "ynnnnnns")
    expect_answer_counts(page, yes=1, no=6, skipped=1)
    page.locator("#answers .tile").first.click()
    page.get_by_role("button", name="Clear answer").click()
    expect_answer_counts(page, no=6, skipped=1)
    page.keyboard.press("u")
    expect_answer_counts(page, yes=1, no=6, skipped=1)


def test_deleted_images_are_replaced_and_never_shown_broken(page, directory_app, image_directory):
    start_search(page, directory_app, "03.png")
    confirmed, question, *_ = get_names(page, "questions")
    page.keyboard.press("y")
    wait_until_idle(page)
    deleted_names = {confirmed, question, get_names(page, "results")[-1]}
    for name in deleted_names:
        (image_directory / name).unlink()
    page.reload()
    assert len(get_names(page, "questions")) == 6
    assert not deleted_names & {*get_names(page, "questions"), *get_names(page, "results")}
    expect(page.locator("#answers img")).to_have_attribute("src", "static/missing.svg")

    corrupt_name = get_names(page, "questions")[0]
    (image_directory / corrupt_name).write_text("no longer an image")
    page.route("**/images/**", lambda route: route.continue_())  # disables the browser's cache
    page.reload()
    expect(page.locator("#questions .question")).to_have_count(6)
    expect(page.locator("#questions").get_by_alt_text(corrupt_name, exact=True)).to_have_count(0)


def test_method_menu_keeps_its_keys_and_back_restores_search(page, digits_app):
    start_search(page, digits_app, "digit-3/0013")
    questions = get_names(page, "questions")
    press_keys(page, ["s", "ArrowRight", "n"])
    assert get_names(page, "answers") == [questions[2], questions[0]]
    page.get_by_label("Method").focus()
    page.keyboard.press("s")
    expect_answer_counts(page, no=1, skipped=1)
    expect(page.get_by_label("Method")).to_have_value("svm_active")
    page.locator("#more-results").click()
    expect(page.locator("#results .tile")).to_have_count(96)

    page.locator("#results .tile").first.click()
    page.get_by_role("button", name="Search from this").click()
    expect_answer_counts(page)
    page.go_back()
    expect(page.get_by_label("Method")).to_have_value("svm_active")
    expect_answer_counts(page, no=1, skipped=1)


def test_answer_in_viewer_keeps_focus_in_matches(page, digits_app):
    start_search(page, digits_app, "digit-4/0004")
    tiles = page.locator("#results .tile")
    tiles.nth(5).focus()
    press_keys(page, ["Enter", "n"])
    expect_answer_counts(page, no=1)
    expect(tiles.nth(5)).to_be_focused()
    press_keys(page, ["Enter", "y"])
    expect_answer_counts(page, yes=1, no=1)
    expect(tiles.first).to_be_focused()


def test_keys_pressed_while_round_loads_answer_next_round(page, digits_app):
    start_search(page, digits_app, "digit-6/0006")
    press_keys(page, "nnnnn")
    wait_until_idle(page)
    held_routes = []
    page.route("**/answer?*", lambda route: held_routes.append(route), times=1)
    with page.expect_request("**/answer?*"):
        press_keys(page, "nys")
    wait_until(lambda: page.evaluate("true") and held_routes)[0].continue_()
    expect_answer_counts(page, yes=1, no=6, skipped=1)
    labels = page.locator(".question").evaluate_all("nodes => nodes.map(node => node.dataset.label)")
    assert labels == ["relevant", "skipped", "", "", "", ""]


@pytest.mark.parametrize("width", [320, 830, 1280])
def test_page_any_width_has_44_pixel_targets_and_no_overflow(page, digits_app, width):
    def check_layout():
        small_controls = page.locator(
            "a:visible, button:visible, select:visible, input:visible"
        ).evaluate_all(
            "nodes => nodes.filter(node => Math.min(node.offsetWidth, node.offsetHeight) < 44)"
            ".map(node => node.outerHTML)"
        )
        assert small_controls == []
        assert page.evaluate("document.documentElement.scrollWidth") <= width

    page.set_viewport_size({"width": width, "height": 700})
    start_search(page, digits_app, "digit-8/0008")
    page.get_by_role("button", name="Yes", exact=True).first.click()
    expect_answer_counts(page, yes=1)
    page.locator("#answers .tile").click()
    check_layout()
    open_start_page(page, digits_app)
    check_layout()


def test_all_images_judged_shows_confirmed_images_or_message(page, directory_app):
    start_search(page, directory_app, "03.png")
    press_keys(page, "n" * 12)
    expect(page.locator("#exhausted")).to_be_visible()
    expect(page.locator("#no-results")).to_be_visible()
    press_keys(page, "uy")
    expect_answer_counts(page, yes=1, no=11)
    assert get_names(page, "results") == get_names(page, "answers")[:1]
    expect(page.locator("#no-results")).to_be_hidden()


def test_unknown_search_shows_error_and_start_page(page, digits_app):
    page.goto(digits_app.url + "#unknown")
    expect(page.get_by_role("alert")).to_contain_text("no such search")
    expect(page.locator("#gallery .tile").first).to_be_visible()


def test_narrow_page_from_upload_to_shutdown_keeps_labels(page, directory_app, image_directory):
    page.set_viewport_size({"width": 320, "height": 640})
    page.goto(directory_app.url)
    expect(page.locator("#about")).to_contain_text("13 images · colour, edge and texture descriptors")
    page.locator("#file").set_input_files({"name": "a.png", "mimeType": "image/png", "buffer": b"text"})
    expect(page.get_by_role("alert")).to_contain_text("not an image")
    page.locator("#file").set_input_files(image_directory / MARKUP_NAME)
    expect(page.locator("#query-name")).to_have_text(MARKUP_NAME)
    assert get_names(page, "results")[0] == MARKUP_NAME
    assert page.evaluate("document.documentElement.scrollWidth") <= 320

    page.get_by_role("button", name="Yes", exact=True).click()
    [confirmed] = get_names(page, "answers")
    assert directory_app.stop() == 0
    page.keyboard.press("n")
    expect(page.get_by_role("alert")).to_contain_text("does not respond")
    expect(page.locator("[data-label=irrelevant]")).to_have_count(0)
    [labels_path] = (directory_app.directory / "relfeed/labels").iterdir()
    assert f'{confirmed}","relevant"' in labels_path.read_text("utf-8-sig")


def test_explore_invalid_options_are_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert main(["explore", "--port", str(listener.getsockname()[1])]) == 1
    assert "Address already in use" in capsys.readouterr().err
    assert main(["explore", "--features", "bmpm"]) == 1
    assert "require a DIRECTORY" in capsys.readouterr().err
