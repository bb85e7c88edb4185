"""An arm that is asked for by name is the arm that its keys would give."""

import pytest

from caft.direction import Direction
from caft.errors import CaftError
from caft.removal.spec import RemovalSpec
from caft.runs.folder import RunFolder
from caft_experiments import Study, load_study
from caft_experiments.study.design import recipes_of
from caft_experiments.study.folder import StudyFolder
from caft_experiments.study.settings import ships
from caft_experiments.study.validation import unused_settings
from no_figures import run_study
from planted_model import FIT, save_planted

ONE_LINE = '[model]\nname = "any"\n[arms]\nbaseline = {}\ncaft = { preset = "caft" }\n'
IN_FULL = """
[model]
name = "any"
[source]
seeds = [1001, 1002, 1003]
[directions]
caft-decision = { method = "joint", objective = "decision" }
caft-selective = { method = "joint", objective = "selective" }
[arms]
baseline = {}
caft = { direction = "caft-decision", distill = 8, distill_direction = "caft-selective" }
"""


@pytest.fixture
def read(tmp_path):
    def read(text, *overrides):
        (tmp_path / "study.toml").write_text(text)
        return load_study(tmp_path / "study.toml", overrides)

    return read


def test_one_line_gives_the_study_that_is_written_in_full(read):
    assert read(ONE_LINE) == read(IN_FULL)
    assert not unused_settings(read(ONE_LINE, "distilling.batch=4", "arms.random.preset=caft-random"))


def test_the_studys_own_keys_win(read):
    own = ["arms.caft.distill=3", 'directions.caft-selective={method="removing", steps=7}', "source.baseline=true"]
    study = read(ONE_LINE, "fit.blocks=[2]", *own)
    selective = study.distill_recipe("caft", 1)
    assert (selective.method, selective.settings.objective) == ("removing", "selective")
    assert (selective.settings.steps, selective.settings.blocks) == (7, (2,))
    assert (study.arms["caft"].distill, study.source.seeds) == (3, ())


def test_a_presets_direction_needs_no_method(read):
    change = "directions.caft-decision.steps=7"
    assert read(ONE_LINE, change) == read(IN_FULL, change)
    assert read(ONE_LINE + "[directions.caft-decision]\nsteps = 7\n") == read(IN_FULL, change)


def test_only_the_direction_of_distilling_is_held_to_keep_honest_habits(read):
    def shipped(study):
        return [recipe.name for recipe in recipes_of(study, study.runs()) if ships(study, recipe)]

    assert shipped(read(ONE_LINE)) == ["caft-selective"]
    assert shipped(read(ONE_LINE, "arms.plain.direction=caft-decision")) == ["caft-decision", "caft-selective"]


def test_a_preset_can_be_swept(read):
    study = read(ONE_LINE, "arms.caft.sweep={distill=[4, 8]}")
    assert [(arm.distill, arm.direction) for arm in study.arms.values()][1:] == [(n, "caft-decision") for n in (4, 8)]
    tuning = "tuning={seeds=[7], rule={correct=1}, sweep={distill=[4, 8]}}"
    assert read(ONE_LINE, 'arms={caft={preset="caft"}}', tuning).arms["caft"].distill_direction == "caft-selective"


def test_a_preset_that_would_do_nothing_is_refused(read):
    with pytest.raises(CaftError, match="preset would do nothing"):
        read(IN_FULL, "arms.caft.preset=caft-random")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("arms.caft.preset=best", "'caft' or 'caft-random'"),
        ("directions.random-decision.steps=7", "directions.random-decision.method: Field required"),
        ("directions.caft-decision.stepz=7", "directions.caft-decision: unknown key 'stepz'"),
        ("directions.caft-decision=joint", "directions.caft-decision: expected an object"),
        ("directions=joint", "directions: Input should be a valid dictionary"),
        ("arms.caft.distill=0", "needs `distill`"),
        ("arms.baseline.preset=caft", "arms.baseline is what the others are compared with"),
    ],
)
def test_what_is_refused(read, override, message):
    with pytest.raises(CaftError, match=message):
        read(ONE_LINE, override)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")
def test_each_stage_of_the_recipe_and_of_its_control_has_its_own_direction(tmp_path):
    settings, _ = save_planted(tmp_path)
    study = Study(
        **{table: getattr(settings, table) for table in ("model", "environment", "sampling")},
        training={"steps": 1, "prompts": 2, "answers": 4, "lora_rank": 2, "lora_alpha": 2, "warmup": 0},
        arms={"caft": {"preset": "caft", "distill": 1}, "random": {"preset": "caft-random", "distill": 1}},
        source={"adapters": [str(tmp_path / "adapter")]},
        fit=FIT.but(steps=4, must_pass=False),
        evaluation={"answers": 1},
    )
    summary = run_study(study, tmp_path / "out")
    assert [run["failure"] for run in summary["runs"]] == [None, None]
    folder = StudyFolder(tmp_path / "out")

    def removal(name):
        return RemovalSpec(Direction.load(folder.direction(name))).describe()

    for arm, name in [("caft", "caft-{}"), ("random", "random-{}-seed1")]:
        run = folder.run(arm, 1)
        assert run.record()["removal"] == removal(name.format("decision"))
        assert RunFolder(run.distilled).record()["removal"] == removal(name.format("selective"))
    for stage in ("decision", "selective"):
        control = Direction.load(folder.direction(f"random-{stage}-seed1"))
        assert control.provenance["target"] == removal(f"caft-{stage}")["sha256"]
    assert "preset" not in folder.study().model_dump(exclude_defaults=True)["arms"]["caft"]
