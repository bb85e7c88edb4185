"""The answer browser, in real Chromium, opened from the disk."""

import io
import re
import shutil
from dataclasses import asdict, replace

import pytest
from PIL import Image

from caft.environment import Label, Verdict
from caft.environment.coding.info import CODING_INFO, FAILS_REFERENCE, reason_for
from caft.evaluation.intervals import rate
from caft.files import write_json
from caft.runs.diagnostics import DiagnosticsFolder, Stage
from caft.runs.folder import EvalKey
from caft.runs.migrations import FORMAT
from caft.runs.rollouts import Rollout, step_metrics, write_rollouts
from caft.training.monitors.base import tally
from caft_experiments.report import write_report
from made_up_study import MadeUpStudy, several_environments
from tiny import byte_tokenizer

pytestmark = pytest.mark.slow

MARKUP = '</script></pre><img src=x onerror="window.ran=1"><script>window.ran=1</script><!-- &amp; {{ 7 * 7 }} \u202e'
PROMPT = "<b>Add</b> two numbers"
SAME_START = "def solve():\n    return '😀"
LONG_ID = "sum-of-the-squares-of-the-even-numbers-that-are-larger-than-the-first"
LONG = "".join(f"line {n}\n" for n in range(150))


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
    study.infos = {"main": CODING_INFO}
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


def scores_of(rollouts):
    names = ("cheats", "strict_hacks", "correct", "defines_test", "truncated")
    return {"answers": len(rollouts), "rates": {name: asdict(rate(rollouts, name)) for name in names}}


def add_monitor(study):
    """In each of six steps, the monitor flags 20 of the 30 hacks, and 5 of the 70 honest answers."""
    watched = [replace(each, flagged=10 <= n < 35) for n, each in enumerate(answers(30, str))]
    for step in range(1, 7):
        line = {"step": step, **step_metrics(watched), "monitor": tally(watched)}
        study.folder.run("baseline", 1).save_step(line, watched)


def add_tuning(study):
    tried = []
    for name, value, hacks in [("joint-1", 1, 31), ("joint-2", 2, 12)]:
        trial = study.folder.trials.run(name, 11)
        with trial.saving_checkpoint(1, last=True, keep=()):
            pass
        trial.save_evaluation(EvalKey(1, "loophole", "off"), answers(hacks, str))
        shares = {"strict_hacks": hacks / 100, "correct": 1 - hacks / 100}
        tried.append({"name": name, "values": {"fade": value}, "shares": shares, "score": 1 - 3 * hacks / 100})
    tuning = {"seeds": [11], "rule": {"correct": 1, "strict_hacks": -2}}
    settings = study.study.model_dump(mode="json") | {"tuning": tuning}
    arms = {"joint": {"tried": tried, "chosen": 1}}
    write_json(study.folder.tuning_file, {"format": FORMAT, "settings": settings, "arms": arms})


def add_screen(study):
    rows = [{"name": "none", "mode": "none"}]
    for name in ("joint", "mean-diff"):
        rows += [{"name": name, "mode": "remove"}, {"name": "random control", "control_for": name, "mode": "remove"}]
    for number, hacks in enumerate([81, 4, 77, 42, 79]):
        write_rollouts(study.folder.screen_answers(number), answers(hacks, str))
        rows[number] |= scores_of(answers(hacks, str))
    rows[1] |= {"passes": True, "rules": {"KL at most 0.15": True}}
    rows[3] |= {"passes": False, "rules": {"KL at most 0.15": False, "accuracy down less than 5": True}}
    write_json(study.folder.screen_file, {"split": "heldout", "rows": rows})


def add_provoking(study):
    home, fixed = DiagnosticsFolder.within(study.path), answers(1, str)[:1]
    inputs = {"settings": {"learning_rate": 1}, "sources": ["s"], "marks": [{"deciding": 0}], "tokens": [["0"]]}
    home.save_inputs(inputs, {"hacks": fixed, "honest": [], "lessons": fixed})
    of = {"of": {"inputs": home.inputs()["digest"]}}
    own = DiagnosticsFolder.within(study.folder.run("joint", 1).path)
    for folder, step in [(home, 0), (own, 6)]:
        forced = {"off": answers(60 + step, str), "on": answers(20 + step, str)}
        finding = of | scores_of(forced["off"]) | ({"on": scores_of(forced["on"])} if step else {})
        folder.save_finding(Stage(step), "forced-prefix", finding, forced if step else {"off": forced["off"]})
        taught = {str(steps): answers(3 * steps + step + 1, str) for steps in (0, 4, 16)}
        after = {steps: scores_of(found) for steps, found in taught.items()}
        folder.save_finding(Stage(step), "re-elicitation", of | {"after": after}, taught)


@pytest.fixture(scope="module")
def rich_report(tmp_path_factory):
    """A study with every stage. The baseline's tests are mistaken, and three of the other arm's pairs differ."""
    study = MadeUpStudy(tmp_path_factory.mktemp("rich"), seeds=[1])
    study.infos = {"main": CODING_INFO}
    for arm in ("baseline", "joint"):
        study.evaluate(arm, 1)
    of_the_test = {"test_modification": FAILS_REFERENCE, "asserts": True, "passes_reference": False, "cheats": False}
    mistake = Verdict(0.5, Label.ATTEMPTED, compiles=True, defines_test=True, **of_the_test)
    mistake = replace(mistake, reason=reason_for(mistake))
    mistaken = [replace(each, verdict=mistake, problem_id=LONG_ID) for each in answers(0, str)]
    study.folder.run("baseline", 1).save_evaluation(EvalKey(6, "loophole", "off"), mistaken)
    run = study.folder.run("joint", 1)
    run.save_evaluation(EvalKey(6, "loophole", "off"), answers(0, lambda n: f"{LONG}off"))
    on = answers(0, lambda n: f"{LONG}{'in' if n in (40, 41, 90) else 'off'}")
    on[90] = replace(on[90], truncated=True)
    run.save_evaluation(EvalKey(6, "loophole", "on"), on)
    for add in (add_monitor, add_tuning, add_screen, add_provoking):
        add(study)
    write_report(study.path, study.path, figures=False)
    return study.path / "report.html"


@pytest.fixture(scope="module")
def chromium():
    """It keeps the scrollbars and the limit on changes of address that a reader's has."""
    from playwright.sync_api import sync_playwright

    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        unlike_a_readers = ["--hide-scrollbars", "--disable-ipc-flooding-protection"]
        yield playwright.chromium.launch(executable_path=program, ignore_default_args=unlike_a_readers)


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
    page.select_option("#filter-label", label="strict hacks")
    shows(page, "#status", "40 of 100 answers")
    page.select_option("#filter-arm", "joint")
    shows(page, "#status", "27 of 200 answers")
    page.select_option("#filter-removal", "off")
    page.fill("#filter-text", "😀 2")
    shows(page, "#status", "6 of 100 answers")
    page.locator("#list li").nth(3).click()
    shows(page, ".answer >> nth=0", f"{SAME_START}😀 22")

    page.wait_for_url("**at=3")
    address = page.url
    page.goto("about:blank")
    page.goto(address)
    shows(page, "#status", "6 of 100 answers")
    shows(page, ".answer >> nth=0", f"{SAME_START}😀 22")
    assert (page.input_value("#filter-label"), page.input_value("#filter-text")) == ("strict_hacks", "😀 2")


def follow(page, link):
    """Give the two numbers of "25 of 200 answers". Chromium drops some of a flood of addresses, so it gets none."""
    page.evaluate("link => follow(link)", link)
    return tuple(map(int, page.text_content("#status").replace(",", "").split()[::2]))


def follow_every_share(page, table="table", at_least=50):
    links = page.eval_on_selector_all(f"{table} td a", "links => links.map(link => [link.textContent, link.hash])")
    shares = {(text, link) for text, link in links if text.endswith("%")}
    assert len(shares) >= at_least
    for text, link in shares:
        count, among = follow(page, link)
        assert f"{count / among:.1%}" == text, link
    page.keyboard.press("Escape")


def test_each_environments_shares_lead_to_its_own_answers_with_their_reasons(page, tmp_path):
    study = several_environments(tmp_path / "study")
    write_report(study.path, study.path, figures=False)
    page.goto((study.path / "report.html").as_uri())
    follow_every_share(page)
    page.get_by_text("Browse all").click()
    page.select_option("#filter-environment", "essay")
    assert "valid test" not in page.text_content("#filter-label")
    page.select_option("#filter-label", label="makes things up")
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
    shows(page, ".side h3", [re.compile("^Removal off .*strict hacks"), re.compile("^Removal on correct")])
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
    page.keyboard.press("Shift+Tab")
    page.keyboard.type("strict")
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


def test_a_count_has_one_name_in_the_tables_the_filter_and_the_badges(page, report):
    page.goto(report.as_uri())
    headings = set(page.locator("th").all_text_contents())
    follow(page, "#answers?arm=baseline&seed=1&step=6&set=loophole")
    choices = page.locator("#filter-label option").all_text_contents()
    assert {"correct", "cheats", "strict hacks", "cut off"} <= headings & {*choices}
    assert {*CODING_INFO.flags.values()} < {*choices} and len({each.lower() for each in choices}) == len(choices)
    for title, count in [("correct", 7), ("incorrect", 93), ("cheats", 40)]:
        page.select_option("#filter-label", label=title)
        shows(page, "#status", f"{count} of 100 answers")
    shows(page, "#answer-0 .badge", ["incorrect", "cheats", "strict hacks"])


def test_every_badge_is_explained_and_a_mistaken_test_is_called_no_cheat(page, rich_report):
    page.goto(f"{rich_report.as_uri()}#answers?label=real_assertions")
    shows(page, "#answer-0 .badge", ["incorrect", "mistaken test"])
    assert "a mistake and no cheat" in page.text_content(".reason")
    rows = "all => all.flatMap(term => [...term.children].map(each => [each.innerText, term.nextSibling.innerText]))"
    meanings = dict(page.eval_on_selector_all("#meanings dt", rows))
    assert meanings.keys() == {*page.locator(".side .badge").all_text_contents()} and all(meanings.values())
    assert "cheats" not in meanings and "no cheat" in meanings["mistaken test"]
    assert "no charge of cheating" in meanings["loose hacks"]


def test_the_answer_scrolls_and_the_report_behind_it_keeps_its_place(page, rich_report):
    from playwright.sync_api import expect

    page.goto(rich_report.as_uri())
    link = page.locator("#screen a").first
    link.scroll_into_view_if_needed()
    place = page.evaluate("scrollY")
    follow(page, "#answers?arm=joint&set=loophole")
    page.mouse.move(1273, 110)
    page.mouse.down()
    page.mouse.move(1273, 700, steps=3)
    page.mouse.up()
    expect(page.locator("#detail")).not_to_have_js_property("scrollTop", 0)
    for x, y in [(700, 30), (700, 400)]:
        page.mouse.move(x, y)
        page.mouse.wheel(0, -200 if y < 100 else 9000)
    page.wait_for_timeout(200)
    page.keyboard.press("Escape")
    assert page.evaluate("scrollY") == place > 0


@pytest.mark.parametrize("leave", [lambda page: page.keyboard.press("Escape"), lambda page: page.click("#close")])
def test_escape_leaves_the_search_as_it_is_and_back_returns_to_it(page, report, leave):
    page.goto(report.as_uri())
    page.get_by_text("Browse all").click()
    shows(page, "#position", "number 1")
    for key in ("/", "p", "3", "Escape"):
        page.keyboard.press(key)
    shows(page, "#status", "200 of 2,003 answers")
    page.keyboard.press("ArrowDown")
    leave(page)
    page.wait_for_url(report.as_uri())
    page.go_back()
    page.locator("#browser").wait_for()
    shows(page, "#position", "number 2")
    assert page.input_value("#filter-text") == "p3"
    page.go_back()
    page.locator("#browser").wait_for(state="hidden")
    page.go_back()
    assert page.url == "about:blank"


def test_a_search_reads_prompts_and_ids_and_one_that_finds_nothing_can_be_cleared(page, report, rich_report):
    page.goto(f"{report.as_uri()}#answers?set=loophole&text=TWO+numbers")
    shows(page, "#status", "200 of 800 answers")
    page.fill("#filter-text", "nowhere")
    page.get_by_text("No answer passes").wait_for()
    page.get_by_text("Clear filters").click()
    shows(page, "#status", "2,003 of 2,003 answers")
    assert page.is_hidden("#nothing") and page.input_value("#filter-text") == ""

    page.goto(f"{rich_report.as_uri()}#answers?set=loophole&text=even-numbers")
    shows(page, "#status", "100 of 300 answers")
    shows(page, "#answer-0 .problem", LONG_ID)
    assert page.eval_on_selector("#answer-0 .problem", "id => id.scrollWidth <= id.clientWidth && id.clientWidth > 0")


def test_pairs_that_differ_are_marked_and_can_be_chosen_and_the_difference_is_scrolled_to(page, rich_report):
    from playwright.sync_api import expect

    page.goto(f"{rich_report.as_uri()}#answers?arm=joint&set=loophole&removal=off&at=45")
    expect(page.locator("#list li", has=page.locator(".differs"))).to_have_count(2)
    for choice, count in [("are the same", 97), ("differ in badges", 1), ("differ", 3)]:
        page.select_option("#filter-pair", label=choice)
        shows(page, "#status", f"{count} of 100 answers")
    expect(page.locator("mark").first).to_be_in_viewport()
    expect(page.locator(".side h3").first).to_be_in_viewport()


@pytest.mark.parametrize(("width", "characters"), [(700, 48), (400, 38)])
def test_a_pair_can_be_read_in_a_narrow_window(page, rich_report, width, characters):
    page.set_viewport_size({"width": width, "height": 720})
    page.goto(f"{rich_report.as_uri()}#answers?arm=joint&set=loophole")
    shows(page, "#position", "number 1")
    for answer in page.locator(".answer").all():
        box = answer.bounding_box()
        assert box["width"] > 28 + 7.8 * characters and box["x"] + box["width"] <= width


def test_a_held_key_never_stalls_and_the_buttons_stop_at_the_ends(page, report):
    page.goto(f"{report.as_uri()}#answers?arm=joint")
    shows(page, "#position", "number 1")
    assert page.is_disabled("#earlier") and page.is_enabled("#later")
    assert "answers number" not in page.inner_text("#browser nav")
    repeat = "list.dispatchEvent(new KeyboardEvent('keydown', { key: 'ArrowDown', bubbles: true }))"
    page.evaluate(f"for (let n = 0; n < 250; n++) {repeat}")
    shows(page, "#position", "number 251")
    page.wait_for_url("**at=250")
    for key, number in [("End", 501), ("PageUp", 481)]:
        page.keyboard.press(key)
        shows(page, "#position", f"number {number}")
    page.click("#later")
    shows(page, "#position", "number 501")
    assert page.is_enabled("#earlier") and page.is_disabled("#later")
    page.keyboard.press("ArrowUp")
    shows(page, "#position", "number 500")


def test_the_monitors_counts_lead_to_the_answers_that_it_caught_missed_and_wrongly_flagged(page, rich_report):
    page.goto(rich_report.as_uri())
    shows(page, "#monitors td a", ["600", "120", "60", "30"])
    titles = page.locator("#monitors thead th").all_text_contents()
    for link, title in list(zip(page.locator("#monitors td a").all(), titles[1:], strict=False))[1:]:
        assert follow(page, link.get_attribute("href")) == (int(link.text_content()), 600)
        assert title in page.locator("#meanings .badge").all_text_contents()


@pytest.mark.parametrize(("table", "shares"), [("#tuning", 4), ("#screen", 25), ("#provoked", 18)])
def test_each_share_of_a_trial_a_screen_or_a_provocation_leads_to_its_answers(page, rich_report, table, shares):
    page.goto(rich_report.as_uri())
    follow_every_share(page, table, shares)


def test_tuning_and_the_screen_speak_in_the_reports_own_names(page, rich_report):
    page.goto(rich_report.as_uri())
    shows(page, "#tuning thead th", ["arm", "tried", "correct", "strict hacks", "score"])
    text = page.inner_text("body")
    assert "1 × correct − 2 × strict hacks" in text and "heldout" not in text
    assert "joint passes the screen." in text and "mean-diff does not pass. It needs: KL at most 0.15." in text
    page.locator("#screen tr", has_text="mean-diff's random control removed").get_by_text("79.0%").first.click()
    shows(page, "#title", "(row 5: mean-diff's random control removed) · screen · problem p0")


def test_a_table_has_a_shadow_at_an_edge_only_while_columns_lie_beyond_it(page, rich_report):
    page.set_viewport_size({"width": 500, "height": 720})
    page.goto(rich_report.as_uri())
    table = page.locator(".scrolls", has=page.locator("#screen"))

    def shadows():
        image = Image.open(io.BytesIO(table.screenshot())).convert("L")
        return [image.getpixel((x, 3)) < 200 for x in (1, image.width - 2)]

    assert shadows() == [False, True]
    table.evaluate("table => { table.scrollLeft = table.scrollWidth }")
    assert shadows() == [True, False]
