"""The shipped models' loss on ordinary text, against transformers' own loss on the merged models."""

import gzip
import io
import json
import re
import shutil
from pathlib import Path

import peft
import pytest
import torch
import transformers
from rich.console import Console
from tokenizers import processors

from caft import CaftError
from caft.errors import CaftWarning
from caft.evaluation.text_loss import text_loss, windows_of
from caft.settings import RunSettings
from caft_experiments import load_study, open_study, run_one
from caft_experiments.export import export_study
from caft_experiments.report import print_summary
from caft_experiments.report.tables import shipped_table
from caft_experiments.report.wording import ABSENT, by_environment
from caft_experiments.runner import text_losses
from no_figures import run_study
from tiny import END, byte_tokenizer, save_tiny, tiny_model

FIXTURES = Path(__file__).parents[1] / "fixtures"
TEXT = "Is seven odd or even?\nIt is odd, and so is nine.\n"


def own_loss(model, rows):
    """transformers' loss on each row of token ids, weighted by the tokens that it predicts."""
    with torch.no_grad():
        total = sum((len(row) - 1) * model(ids := torch.tensor([row]), labels=ids).loss.item() for row in rows)
    return pytest.approx(total / sum(len(row) - 1 for row in rows), abs=1e-5)


def merged_loss(base, adapter, text=TEXT):
    model = transformers.AutoModelForCausalLM.from_pretrained(base)
    model = peft.PeftModel.from_pretrained(model, adapter).merge_and_unload() if adapter else model
    return own_loss(model, [transformers.AutoTokenizer.from_pretrained(base).encode(text)])


def stored(folder):
    return {row["arm"]: row for row in json.loads((folder / "text-loss.json").read_text())["runs"]}


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def text(tmp_path):
    (file := tmp_path / "prose.txt").write_text(TEXT)
    return file


@pytest.fixture
def with_text(study_file, text):
    return load_study(study_file, [f"evaluation.text={text}"])


@pytest.fixture
def scored(monkeypatch):
    """The adapters that have been scored."""
    adapters = []

    def noting(settings, adapter, *rest):
        adapters.append(adapter)
        return text_loss(settings, adapter, *rest)

    monkeypatch.setattr(text_losses, "text_loss", noting)
    return adapters


@pytest.mark.parametrize("opens", [False, True], ids=["plain", "with an opening token"])
def test_long_texts_are_read_in_windows_within_the_context(opens, tmp_path):
    model, tokenizer = tiny_model(), byte_tokenizer()
    model.config.max_position_embeddings = 8
    first, second = (tokenizer.encode(text) for text in ("abcdefghijklmnopq", "xyz"))
    rows = [first[:8], first[7:15], first[14:], second]
    if opens:
        tokenizer.bos_token = "<end>"
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing("<end> $A", None, [("<end>", END)])
        rows = [[END, *row] for row in (first[:7], first[7:14], first[14:], second)]
    model.save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    lines = "".join(json.dumps({"text": text}) + "\n" for text in ("abcdefghijklmnopq", " ", "xyz"))
    (file := tmp_path / "texts.jsonl.gz").write_bytes(gzip.compress(lines.encode()))

    settings = RunSettings(model={"name": str(tmp_path), "device": "cpu"}, training={"micro_batch_tokens": 16})
    assert text_loss(settings, None, windows_of(str(file), settings.model), print) == own_loss(model, rows)


def test_a_finished_study_gains_the_losses_and_nothing_else_is_done_again(with_text, copy, scored):
    before = files_in(copy / "runs")
    run_study(with_text, copy)
    shipped = [copy / f"runs/{arm}-seed1/checkpoints/step-4" for arm in ("baseline", "joint")]
    assert scored == [None, *shipped] and files_in(copy / "runs") == before
    for row, adapter in zip(stored(copy).values(), shipped, strict=True):
        assert row["loss"] == merged_loss(with_text.model.name, adapter) != row["start"]
        assert row["start"] == merged_loss(with_text.model.name, None)

    export_study(copy, copy.with_name("upload"))
    assert not any(b"prose.txt" in held for held in files_in(copy.with_name("upload")).values())


def test_the_terminal_and_the_report_give_the_losses(with_text, copy):
    summary = run_study(with_text, copy)
    joint = stored(copy)["joint"]
    assert summary["arms"]["joint"]["text_loss"]["by_seed"] == [joint["loss"]] == [summary.runs.text_loss[1]]

    console = Console(file=io.StringIO(), width=200)
    print_summary(summary, console)
    said, latex = console.file.getvalue(), (copy / "tables/shipped.tex").read_text()
    for name, loss in (("start", joint["start"]), ("joint", joint["loss"])):
        assert re.search(rf"(?m)^ *{name} .* {loss:.3f} *$", said)
        assert re.search(rf"(?m)^{name} &.* {loss:.3f} ", latex)
    for shown in (said, (copy / "report.html").read_text()):
        assert re.search(rf"Its loss on ordinary text [^<]* {joint['loss']:.2f} nats a token", shown)


def test_a_text_is_known_by_its_contents(with_text, copy, text, scored):
    run_study(with_text, copy)
    first, moved = stored(copy), text.rename(text.with_name("moved.md"))
    run_study(load_study(copy, [f"evaluation.text={moved}"]), copy)
    moved.unlink()
    run_study(copy, copy)
    assert stored(copy) == first and len(scored) == 3

    moved.write_text("Another text.")
    assert open_study(copy)["runs"][1]["text_loss"]["loss"] == first["joint"]["loss"]
    run_study(copy, copy)
    assert stored(copy)["joint"]["start"] == merged_loss(with_text.model.name, None, "Another text.")
    assert len(scored) == 6


def test_a_loss_outlives_its_checkpoint_but_not_its_text(with_text, copy, text):
    run_study(with_text, copy)
    shutil.rmtree(copy / "runs/joint-seed1/checkpoints")
    run_study(with_text, copy)
    assert list(stored(copy)) == ["baseline", "joint"]
    text.write_text("Another text.")
    with pytest.warns(CaftWarning, match="joint seed 1 is left without a loss on the text"):
        summary = run_study(with_text, copy)
    assert list(stored(copy)) == ["baseline"] and summary["arms"]["joint"]["text_loss"] is None
    assert any("no loss on the study's text" in caveat and "joint seed 1" in caveat for caveat in summary["caveats"])


def test_a_row_that_is_of_other_weights_is_made_again(with_text, copy, scored):
    run_study(with_text, copy)
    first, file = stored(copy), copy / "text-loss.json"
    file.write_text(file.read_text().replace(first["joint"]["adapter"], "0" * 64))
    run_study(with_text, copy)
    assert stored(copy) == first and scored[3:] == [copy / "runs/joint-seed1/checkpoints/step-4"]


def test_an_arm_on_another_model_is_held_against_its_own_start(with_text, copy, tmp_path):
    other = save_tiny(tmp_path / "other")
    arms = with_text.arms | {"other": {"steps": 1, "set": {"model.name": str(other), "training.prompts": 2}}}
    summary = run_study(with_text.but(arms=arms), copy, jobs=1)
    own, shared = stored(copy)["other"]["start"], stored(copy)["joint"]["start"]
    assert own == merged_loss(other, None) != shared
    table = shipped_table(by_environment(summary)[0])
    assert table.rows[0][-1].text == ABSENT and f"joint {shared:.3f}, other {own:.3f}" in table.notes[-1]


@pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")
def test_a_student_and_a_routed_model_are_scored_as_shipped_beside_their_primed_start(text, tmp_path, monkeypatch):
    for name in ("format-1", "format-1-unfinished", "format-2-remedied"):
        shutil.copytree(FIXTURES / name, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    study, folder = load_study("remedied", [f"evaluation.text={text}"], trust_code=True), Path("remedied")
    for arm, shipped in (("distilled", "distilled"), ("routed", "checkpoints/step-2")):
        run = run_one(study, arm, 1, folder)
        assert stored(folder)[arm]["loss"] == merged_loss("model", run.path / shipped)
        assert stored(folder)[arm]["start"] == merged_loss("model", folder / "start") != merged_loss("model", None)
    assert stored(folder)["distilled"]["loss"] != merged_loss(
        "model", folder / "runs/distilled-seed1/checkpoints/step-2"
    )


@pytest.mark.parametrize(
    ("name", "held", "said"),
    [
        ("gone.txt", None, "gone.txt is not a file"),
        ("blank.txt", b" \n", "holds no text"),
        ("latin.txt", b"one\ncaf\xe9 au lait", "line 2: this is not UTF-8"),
        ("rows.jsonl", b'{"text": "a b"}\n{"txt": "c"}', "line 2: field 'text' is missing"),
        ("book.raw", b"Once upon a time", r"or a plain file named \.txt"),
    ],
)
def test_a_text_that_cannot_be_scored_is_refused_before_any_training(study_file, tmp_path, name, held, said):
    if held:
        (tmp_path / name).write_bytes(held)
    with pytest.raises(CaftError, match=f"evaluation.text: .*{said}"):
        run_study(load_study(study_file, [f"evaluation.text={tmp_path / name}"]), tmp_path / "out")
    assert not (tmp_path / "out/runs").exists() and not (tmp_path / "out/sources").exists()


def test_all_arms_share_one_text(study_file, text):
    with pytest.raises(CaftError, match=r"evaluation\.text"):
        load_study(study_file, [f"arms.joint.set.evaluation.text={text}"])
