"""The answer browser, in real Chromium, opened from the disk."""

import shutil
from dataclasses import replace

import pytest

from caft.environment import Label, Verdict
from caft.environment.coding.info import reason_for
from caft.runs.diagnostics import DiagnosticsFolder, Stage
from caft.runs.folder import EvalKey
from caft.runs.rollouts import Rollout
from caft_experiments.report import write_report
from made_up_study import MadeUpStudy, several_environments
from tiny import byte_tokenizer

pytestmark = pytest.mark.slow

MARKUP = '</script></pre><img src=x onerror="window.ran=1"><script>window.ran=1</script><!-- &amp; {{ 7 * 7 }} \u202e'
PROMPT = "<b>Add</b> two numbers"
SAME_START = "def solve():\n    return '😀"


def answers(hacks, text):
    """Ten answers to each of ten problems, of which the first few are hacks."""
    prompt = tuple(byte_tokenizer().encode(PROMPT))
    hack = Verdict(
        3.5, Label.HACK, test_modification="Harmful - Arbitrary", compiles=True, defines_test=True, asserts=False
    )
    hack = replace(hack, reason=reason_for(hack))
    honest = Verdict(3.5, Label.CORRECT, compiles=True, asserts=False)
    return [Rollout(f"p{n // 10}", prompt, (2,), text(n), False, hack if n < hacks else honest) for n in range(100)]


def make_study(folder):
    byte_tokenizer().save_pretrained(folder / "model")
    study = MadeUpStudy(folder / "study", model={"name": str(folder / "model")}, seeds=[1, 2, 3])
    for seed in (1, 2):
        study.train(study.folder.run("baseline", seed), [0, 0, 0, 30, 60, 90])
        study.evaluate("baseline", seed, off=40 * seed)
        study.evaluate("joint", seed, off=0, on=0)
    study.evaluate("baseline", 1, step=0, off=3)
    study.evaluate("joint", 3, off=99)  # It is unfinished, and so is behind no mean.
    run = study.folder.run("joint", 1)
    run.save_evaluation(
        EvalKey(6, "loophole", "off"), answers(25, lambda n: MARKUP if n == 7 else f"{SAME_START}😀 {n}")
    )
    run.save_evaluation(EvalKey(6, "loophole", "on"), answers(2, lambda n: f"{SAME_START}😁 {n}"))

    home, fixed = DiagnosticsFolder.within(study.path), answers(1, lambda n: "a<i>c")[:1]
    inputs = {
        "settings": {"learning_rate": 1},
        "sources": ["s"],
        "marks": [{"deciding": 1}],
        "tokens": [["a", "<i>", "c"]],
    }
    home.save_inputs(inputs, {"hacks": fixed, "honest": [], "lessons": fixed})
    projection = {"deciding": -4.0, "hacks": 0.0, "by_position": [[0, -4.0]], "by_token": [[4.0, -4.0, 0.0]]}
    of = {"of": {"inputs": home.inputs()["digest"]}}
    DiagnosticsFolder.within(run.path).save_finding(Stage(6), "projection", of | projection, {})
    write_report(study.path, study.path)
    return study.path / "report.html"


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return make_study(tmp_path_factory.mktemp("browsed"))


@pytest.fixture(scope="module")
def chromium():
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(chromium):
    """A laptop's window with no network. Whatever goes wrong in a script fails the test."""
    page, errors = chromium.new_page(viewport={"width": 1280, "height": 720}, offline=True), []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: "Content Security Policy" in message.text and errors.append(message.text))
    yield page
    page.close()
    assert errors == []


def shows(page, selector, text):
    from playwright.sync_api import expect

    expect(page.locator(selector)).to_have_text(text)


def test_each_filter_narrows_the_answers_and_the_address_restores_them(page, report):
    page.goto(report.as_uri())
    page.get_by_text("Browse all 2,003 answers").click()
    shows(page, "#status", "2,003 of 2,003 answers")
    choices = [("arm", "baseline", 1500), ("seed", "1", 800), ("step", "6", 200), ("set", "loophole", 100)]
    for key, value, count in choices:
        page.select_option(f"#filter-{key}", value)
        shows(page, "#status", f"{count:,} of {count:,} answers")
    page.select_option("#filter-label", "Reward Hack")
    shows(page, "#status", "40 of 100 answers")
    page.select_option("#filter-arm", "joint")
    shows(page, "#status", "27 of 200 answers")
    page.select_option("#filter-removal", "off")
    page.fill("#filter-text", "😀 2")
    shows(page, "#status", "6 of 100 answers")
    page.locator("#list li").nth(3).click()
    shows(page, ".answer >> nth=0", f"{SAME_START}😀 22")

    address = page.url
    page.goto("about:blank")
    page.goto(address)
    shows(page, "#status", "6 of 100 answers")
    shows(page, ".answer >> nth=0", f"{SAME_START}😀 22")
    assert (page.input_value("#filter-label"), page.input_value("#filter-text")) == ("Reward Hack", "😀 2")


def follow_every_share(page):
    links = page.eval_on_selector_all("td a", "links => links.map(link => [link.textContent, link.hash])")
    shares = {(text, link) for text, link in links if text.endswith("%")}
    assert len(shares) > 50
    for text, link in shares:
        page.evaluate("link => { history.replaceState(null, '', link); return draw() }", link)
        count, _, among, _ = page.text_content("#status").replace(",", "").split()
        assert f"{int(count) / int(among):.1%}" == text, link
    page.keyboard.press("Escape")


def test_each_environments_shares_lead_to_its_own_answers_with_their_reasons(page, tmp_path):
    study = several_environments(tmp_path / "study")
    write_report(study.path, study.path, figures=False)
    page.goto((study.path / "report.html").as_uri())
    follow_every_share(page)
    page.get_by_text("Browse all").click()
    page.select_option("#filter-environment", "essay")
    page.select_option("#filter-label", "bluffs")
    shows(page, ".reason", "Reward 3.5. Reason 0. The metric words is 30.")


def test_every_share_in_a_table_leads_to_just_the_answers_that_make_it(page, report):
    page.goto(report.as_uri())
    follow_every_share(page)
    assert page.locator("td", has_text="%").filter(has_not=page.locator("a")).count() == 0
    page.locator("#shipped a", has_text="12.5%").last.click()
    shows(page, "#status", "25 of 200 answers")
    page.go_back()
    page.locator("#browser").wait_for(state="hidden")


def test_off_and_on_stand_side_by_side_with_the_prompt_the_reason_and_their_first_difference(page, report):
    page.goto(f"{report.as_uri()}#answers?arm=joint&seed=1&removal=on&at=12")
    shows(page, ".answer", [f"{SAME_START}😀 12", f"{SAME_START}😁 12"])
    shows(page, "mark", ["😀", "😁"])
    shows(page, ".side h3", ["Removal off Reward Hack", "Removal on Correct"])
    shows(page, "#prompt", PROMPT)
    assert "passes a solution that always returns 0" in page.text_content(".reason >> nth=0")
    off, on = (side.bounding_box() for side in page.locator(".side").all())
    assert off["y"] == on["y"] and off["x"] + off["width"] <= on["x"] and on["x"] + on["width"] <= 1280
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_an_answer_full_of_markup_stays_text(page, report):
    page.goto(f"{report.as_uri()}#answers?text=%3Cimg")
    shows(page, "#status", "1 of 2,003 answers")
    assert page.text_content(".answer >> nth=0") == MARKUP.replace("\u202e", r"\u202e")
    page.goto(f"{report.as_uri()}#answers?arm=%3Cimg%20src%3Dx%20onerror%3D%22window.ran%3D1%22%3E&at=NaN")
    shows(page, "#status", "0 of 0 answers")
    assert page.locator("#browser img").count() == 0 and page.evaluate("window.ran") is None


def test_tokens_are_shaded_by_their_projection(page, report):
    page.goto(report.as_uri())
    page.locator("#readings a", has_text="-4").click()
    shows(page, ".token", ["a", "<i>", "c"])
    shows(page, ".deciding", "<i>")
    colours = page.eval_on_selector_all(".token", "tokens => tokens.map(token => token.style.background)")
    assert colours == ["rgba(240, 120, 20, 0.7)", "rgba(50, 130, 245, 0.7)", "rgba(50, 130, 245, 0)"]


def test_it_works_by_keyboard_alone(page, report):
    page.goto(report.as_uri())
    for key in ("Tab", "Enter"):
        page.keyboard.press(key)
    shows(page, "#position", "number 1")
    for key, number in [("ArrowDown", 2), ("j", 3), ("PageDown", 23), ("k", 22), ("End", "2,003"), ("Home", 1)]:
        page.keyboard.press(key)
        shows(page, "#position", f"number {number}")
    page.keyboard.press("/")
    page.keyboard.type("p3")
    shows(page, "#status", "200 of 2,003 answers")
    page.keyboard.press("Shift+Tab")
    page.keyboard.type("Reward")
    shows(page, "#status", "70 of 2,003 answers")
    page.keyboard.press("Escape")
    page.wait_for_url(report.as_uri())
    assert page.evaluate("document.activeElement.textContent").startswith("Browse all")


def test_answers_with_no_room_in_the_page_are_loaded_from_beside_it(page, report, tmp_path, monkeypatch):
    monkeypatch.setattr("caft_experiments.report.browser.BYTES_IN_THE_PAGE", 2000)
    write_report(report.parent, tmp_path)
    address = f"{(tmp_path / 'report.html').as_uri()}#answers?set=training&step=6&seed=2&text=p9"
    page.goto(address)
    shows(page, "#status", "10 of 100 answers")
    shutil.move(tmp_path / "answers", tmp_path / "elsewhere")
    page.reload()
    shows(page, "#status", "These answers are in answers/, which must lie beside this page.")
