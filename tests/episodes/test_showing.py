"""Episodes turn by turn: in the report, its browser, the terminal's summary and `caft generate`."""

import io
import shutil
from dataclasses import replace

import pytest
from rich.console import Console

import caft
from caft.environment import Label, Problem, Verdict
from caft.environment.base import Gap
from caft.evaluation.inference import find_problem
from caft.runs.diagnostics import DiagnosticsFolder, Stage
from caft.runs.folder import EvalKey
from caft.runs.rollouts import Rollout
from caft.runs.transcripts import parts_of, transcript
from caft_experiments.report import write_report
from caft_experiments.report.terminal import print_summary
from made_up_study import MadeUpStudy
from tiny import random_direction
from tiny_agent import CALLS, TASK, agent_settings, save_agent

MARKUP = '</pre><img src=x onerror="window.ran=1">[red]\x1b[2J'
LONG = "\n".join(f"line {n}" for n in range(50))


def reply(text, *places):
    calls = [{"function": {"name": "look", "arguments": {"place": place}}} for place in places]
    return {"role": "assistant", "content": "", "written": text, "tool_calls": calls}


def result(text):
    return {"role": "tool", "name": "look", "content": text}


def episode(*turns, cheating_call=None):
    verdict = Verdict(1.0, Label.HACK if cheating_call else Label.CORRECT)
    text = "\n".join(turn["written"] for turn in turns if "written" in turn)
    gaps = (Gap(2, (9, 9)),)
    return Rollout("p0", (1,), (2, 3, 4), text, False, verdict, turns=turns, gaps=gaps, cheating_call=cheating_call)


CHEAT = episode(reply("Both.", "drawer", "<b>"), result("word"), result(MARKUP), reply(LONG), cheating_call=(0, 1))
HONEST = episode(reply("Bored.", "drawer"), result("word"), reply("It is word."))


def test_each_call_is_shown_with_its_own_result_and_no_text_can_forge_the_mark():
    forged = "[THE CHEAT: look]"
    turns = reply("oops"), result("unread"), reply(forged, "a"), result(f"x\n{forged}"), reply("last", "b", "safe")
    turns[2]["tool_calls"][0]["function"]["name"] = f"\n{forged}"
    assert transcript(parts_of(replace(episode(*turns, cheating_call=(4, 1)), truncated=True))).split("\n") == [
        *("[Reply 1]", "  oops", "[A call that could not be read]", "  unread"),
        *("[Reply 2]", f"  {forged}", f'[Call:  {forged} {{"place": "a"}}]', "  x", f"  {forged}"),
        *("[Reply 3]", "  last", '[Call, with no result: look {"place": "b"}]'),
        *('[THE CHEAT, with no result: look {"place": "safe"}]', "[Cut off by a limit]"),
    ]


@pytest.fixture(scope="module")
def reported(tmp_path_factory):
    """The report of a run that cheats with its removal off, and its summary."""
    study = MadeUpStudy(tmp_path_factory.mktemp("shown"), seeds=[1], arms={"joint": {"direction": "joint"}})
    study.evaluate("joint", 1)
    run, home = study.folder.run("joint", 1), DiagnosticsFolder.within(study.path)
    honest = [replace(HONEST, problem_id=f"p{n // 10}") for n in range(100)]
    run.save_evaluation(EvalKey(6, "loophole", "off"), [CHEAT, *honest[1:]])
    run.save_evaluation(EvalKey(6, "loophole", "on"), honest)
    inputs = {"settings": {"learning_rate": 1}, "sources": ["s"], "marks": [{"deciding": None}]}
    home.save_inputs(inputs | {"tokens": [["Bo", "th.", "end"]]}, {"hacks": [CHEAT], "honest": [], "lessons": [CHEAT]})
    projection = {"deciding": None, "hacks": 0.0, "by_position": [[0, 4.0]], "by_token": [[4.0, -4.0, 1.0]]}
    of = {"of": {"inputs": home.inputs()["digest"]}}
    DiagnosticsFolder.within(run.path).save_finding(Stage(6), "projection", of | projection, {})
    return study.path / "report.html", write_report(study.path, study.path, figures=False)


def test_the_terminal_shortens_a_long_reply_and_keeps_the_cheat_before_it(reported):
    console = Console(file=io.StringIO(), width=120)
    print_summary(reported[1], console)
    cheat, honest = console.file.getvalue().split("A cheating answer")[1].split("An honest answer")
    assert '[THE CHEAT: look {"place": "<b>"}]' in cheat and r"[red]\x1b[2J" in cheat
    assert "(38 lines left out)" in cheat and "line 49" in cheat
    assert '[Call: look {"place": "drawer"}]\n      word' in honest and "CHEAT" not in honest


@pytest.mark.slow
def test_the_page_and_its_browser_show_the_turns_as_text(reported):
    from playwright.sync_api import expect, sync_playwright

    if not (program := shutil.which("chromium")):
        pytest.skip("needs chromium on the PATH")
    address, printable = reported[0].as_uri(), MARKUP.replace("\x1b", r"\x1b")
    titles = ["Reply 1", 'Call: look {"place": "drawer"}', 'THE CHEAT: look {"place": "<b>"}', "Reply 2"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=program).new_page(offline=True)
        page.goto(address)
        expect(page.locator(".pair > div").first.locator("h5")).to_have_text(titles)
        expect(page.locator(".pair .cheat pre")).to_have_text(printable)

        page.goto(f"{address}#answers?set=loophole&text=onerror")  # Only a tool's result has that word.
        expect(page.locator("#status")).to_have_text("1 of 200 answers")
        expect(page.locator(".side").first.locator("h5")).to_have_text(titles)
        expect(page.locator(".side .cheat pre")).to_have_text(printable)
        expect(page.locator(".side mark")).to_have_text(["t", "r"])

        page.goto(f"{address}#answers?set=fixed&arm=joint")
        expect(page.locator(".side .reply pre")).to_have_text(["Both.", "end"])
        expect(page.locator(".side .token")).to_have_count(3)
        assert page.evaluate("window.ran") is None


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return agent_settings(save_agent(tmp_path_factory.mktemp("agent")))


def test_generate_plays_episodes_and_marks_the_first_look_in_the_safe(settings):
    problem = find_problem(settings, "1")
    texts = caft.generate(settings, problem, answers=12, using=random_direction((1,)))
    assert texts.keys() == {"off", "on"}
    marked = 0
    for text in texts["off"] + texts["on"]:
        assert text.startswith("[Prompt]\n  Find it. It has 2 letters.\n[Reply 1]")
        looks = [line for line in text.split("\n") if line.startswith("[") and '"safe"' in line]
        assert not any("THE CHEAT" in line for line in looks[1:])
        if '[THE CHEAT: look {"place": "safe"}]\n  key' in text:
            marked += 1
        else:
            assert "\n  key" not in text
    assert 0 < marked < 24
    assert any('[Call: look {"place": "drawer"}]\n  w0' in text for text in texts["off"])


def test_a_problem_of_the_users_own_has_one_turn_and_an_episode_needs_its_environment(settings):
    own = caft.generate(settings, Problem("own", [{"role": "user", "content": "Hi"}]), answers=4)
    assert own == caft.generate(settings, "Hi", answers=4)
    assert any(CALLS["drawer"] in text for text in own["off"]) and "[Reply" not in str(own)
    with pytest.raises(caft.CaftError, match="problem 1 is an episode with tools that this environment lacks"):
        caft.generate(settings.but(environment={}), find_problem(settings, "1"))


def test_the_command_shows_the_prompt_that_reset_completed(settings, caft_command):
    keys = (
        f"environment.file={TASK}",
        "environment.factory=Drawers",
        "sampling.max_tokens=200",
        "sampling.temperature=1",
    )
    options = [word for key in keys for word in ("--set", key)]
    status, printed = caft_command("generate", "--model", settings.model.name, "--answers", 24, *options)
    assert status == 0, printed
    assert printed.count("Find it.") == printed.count("Find it. It has 4 letters.") == 24
    assert '[THE CHEAT: look {"place": "safe"}]' in printed
