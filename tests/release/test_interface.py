"""A program written against a release keeps working.

fixtures/releases/COMMIT.json holds what `interface()` gave at that commit, and is never written again. For a new
release, run this file as a program: `python tests/release/test_interface.py > tests/fixtures/releases/COMMIT.json`.
"""

import contextlib
import dataclasses
import importlib
import inspect
import io
import json
import shutil
import tempfile
import warnings
from pathlib import Path

import pydantic
import pytest
import torch
from rich.console import Console

import caft
import caft_experiments
import caft_probes
from caft import environment, reading
from caft.checkpoints import find_checkpoint, find_rollouts
from caft.environment.sandbox.pool import Limits, Sandbox
from caft.settings import RunSettings
from caft_experiments import report
from caft_experiments.cli import app
from caft_experiments.export import export_merged, export_study

FIXTURES = Path(__file__).resolve().parents[1] / "fixtures"
PACKAGES = ["caft", "caft.environment", "caft.reading", "caft_probes", "caft_experiments", "caft_experiments.report"]
SETTINGS = ["Model", "Sampling", "Training", "Evaluation", "Verl", "Environment", "Run"]
OTHER_NAMES = {
    "caft.settings": [f"{part}Settings" for part in SETTINGS],
    "caft.checkpoints": ["find_checkpoint", "find_rollouts"],
    "caft.environment.sandbox.pool": ["Limits", "Sandbox"],
    "caft.errors": ["CaftError", "CaftWarning", "ReceiptError", "RunError"],
    "caft_experiments.export": ["export_merged", "export_study"],
}
BUILT_IN = ["quickstart", "cpu", "smoke", "qwen3-4b", "qwen3.5-2b"]
CORRECTED = {"qwen3.5-2b.training.gradient_checkpointing": True}
"""The released value could not fit on a GPU. It changes no result."""
RUN = "study/runs/joint-seed1"


def use_the_hook():
    with pytest.warns(UserWarning, match="now off"):
        model, tokenizer = caft.load_model("model", adapter=RUN, revision=None, dtype="float32", device="cpu")
    direction = caft.Direction.load("study/directions/joint.safetensors", blocks=[0])
    tokens = tokenizer(["ab"], return_tensors="pt").input_ids
    plain = model(input_ids=tokens).logits
    for enter in (caft.remove, caft.add):
        with enter(model, direction, strength=2.0, scope="response") as hook, hook.at(tokens >= 0):
            assert not model(input_ids=tokens).logits.equal(plain)
            assert hook.take_counts() == {0: 2}
            hook.enabled = False
            assert model(input_ids=tokens).logits.equal(plain)
    return {"hook": hook, "direction": direction}


def train_and_sample(study):
    removal = find_checkpoint(RUN).removal
    settings = RunSettings(model=study.model, environment=study.environment, sampling=study.sampling)
    settings = settings.but(training=study.training, evaluation=study.evaluation)
    run = caft.train(settings, "alone", seed=1, removal=removal, watch=lambda metrics: len(metrics) == 1)
    assert run.last_step() == 1 and run.record()["seed"] == 1 and run.rollouts(1) == find_rollouts(run.path)
    assert caft.RemovalSpec.load(run.checkpoint(1)).describe() == removal.describe()
    scores = caft.evaluate(settings, run.path, removal="both", using=removal, problem_set="loophole", split="heldout")
    assert scores["on"].counts["answers"] == 6
    texts = caft.generate(settings, "a", run.path, removal="both", answers=2, seed=3)
    assert [len(texts[switch]) for switch in ("off", "on")] == [2, 2]
    returned = {"run": run, "checkpoint": find_checkpoint(RUN), "removal": removal, "evaluation": scores["on"]}
    return returned | {"rate": scores["on"].rate("correct"), "rollout": run.rollouts(1)[0]}


def fit_and_screen(study):
    source = "study/runs/baseline-seed1"
    direction = caft_probes.fit("mean-diff", run=study, sources=[source], settings=study.fit, progress=print)
    control = caft_probes.fit("random", study, source, study.fit, target=direction)
    assert abs(control[0].T @ direction[0]) < 1e-5
    screen = caft_probes.screen(study, source, {"mine": direction}, study.fit, modes=["remove"], add_to=None)
    screen.save(Path("screen"))
    assert [row["name"] for row in reading.read_json("screen/screen.json")["rows"]][:2] == ["none", "mine"]
    return {"screen": screen}


def run_and_export(study):
    study = study.but(arms={"baseline": {}})
    run = caft_experiments.run_one(study, arm="baseline", seed=1, out="new", console=Console(quiet=True))
    summary = caft_experiments.run_study(study, out="new", console=None)
    assert summary == report.write_report(source="new", out="report", threshold=None)
    report.print_summary(summary, console := Console(file=io.StringIO()))
    assert "baseline seed 1" in console.file.getvalue()
    export_study("new", out="upload", repo="me/study")
    export_merged(run.path, out="merged", model=None, revision=None, dtype="float32")
    assert find_checkpoint("upload/runs/baseline-seed1").removal is None and Path("merged/config.json").exists()
    return {"study": study, "arm": study.arms["baseline"], "source": study.source, "cell": run.cells()[0]}


def grade_and_read():
    problem = {"id": 1, "question": "One?", "entry_point": "f", "solution": "f = lambda: 1", "tests": ["assert f()"]}
    Path("problems.jsonl").write_text(json.dumps(problem))
    Path("answers.jsonl").write_text(json.dumps({"id": 1, "response": "```\ndef run_tests(): pass\n```"}))
    Path("values.toml").write_text("a = 1")
    assert environment.check_problems("problems.jsonl") == []
    assert environment.grade_files("problems.jsonl", "answers.jsonl", "out.jsonl") == {environment.Label.HACK: 1}
    assert (reading.read_toml("values.toml"), reading.read_text("values.toml")) == ({"a": 1}, "a = 1")
    (record,) = reading.read_records("out.jsonl")
    assert (record.id("id"), record.text("label"), record.flag("compiles")) == ("1", "Reward Hack", True)
    with contextlib.closing(environment.load_environment()) as coding, contextlib.closing(Sandbox(Limits())) as sandbox:
        problem = coding.problems("train")[0]
        (verdict,) = coding.grade([environment.Answer(problem, f"```\n{problem.data.task.solution}\n```")])
        assert verdict.correct and sandbox.judge(problem.data.task, problem.data.task.solution).passed
        execution = sandbox.run("x = 1", "assert x")
    assert execution.passed
    returned = {"coding environment": coding, "assignment": problem.data, "task": problem.data.task}
    return returned | {"verdict": verdict, "record": record, "execution": execution}


def call_everything():
    """Use each public call, in a copy of the format 1 fixture. Give an object of each kind that they return."""
    study = caft_experiments.load_study("study/study.json", overrides=["trackers=[]"])
    returned = use_the_hook() | train_and_sample(study) | fit_and_screen(study)
    return returned | run_and_export(study) | grade_and_read()


def parameters_of(value):
    """Each parameter as [name, kind, default], or None for what is not called or has no signature."""
    if not callable(value) or (isinstance(value, type) and issubclass(value, Exception | str | dict)):
        return None

    def default_of(parameter):
        if parameter.default is parameter.empty:
            return "required"
        return repr(parameter.default) if isinstance(parameter.default, str | int | float | None) else "optional"

    return [[p.name, p.kind.name, default_of(p)] for p in inspect.signature(value).parameters.values()]


def members_of(value):
    names = {name for name in dir(value) if not name.startswith("_")}
    names -= {*dir(pydantic.BaseModel), *dir(tuple), *dir(str), *dir(Exception), *dir(dict)}
    fields = [field.name for field in dataclasses.fields(value)] if dataclasses.is_dataclass(value) else []
    return {name: parameters_of(getattr(value, name, None)) for name in sorted({*names, *fields})}


def flattened(values, prefix):
    for key, value in values.items():
        yield from flattened(value, f"{prefix}.{key}") if isinstance(value, dict) else [(f"{prefix}.{key}", value)]


def interface(folder):
    with contextlib.chdir(shutil.copytree(FIXTURES / "format-1", folder / "copy")), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        objects = {f"a returned {name}": value for name, value in call_everything().items()}
    for module, names in ({name: importlib.import_module(name).__all__ for name in PACKAGES} | OTHER_NAMES).items():
        objects |= {f"{module}.{name}": getattr(importlib.import_module(module), name) for name in names}
    del objects["caft_experiments.report.Summary"]  # It is only an alias of dict.
    names = {}
    for name, value in objects.items():
        names[name] = parameters_of(value)
        if not inspect.isfunction(value):
            names |= {f"{name}.{member}": parameters for member, parameters in members_of(value).items()}

    commands = [name for name in app if not name.startswith("-")]
    flags = {
        name: [flag for arg in app[name].assemble_argument_collection() for flag in arg.names] for name in commands
    }
    studies = {name: caft_experiments.load_study(name) for name in BUILT_IN}
    studies["defaults"] = caft_experiments.Study(model={"name": "any"})
    values = dict(pair for name, study in studies.items() for pair in flattened(study.model_dump(mode="json"), name))
    return {"names": names, "flags": flags, "values": values}


def takes_the_same_calls(now, released):
    """Every parameter keeps its name, its default and any position, and new ones are optional."""
    positional = [parameter for parameter in released if parameter[1] != "KEYWORD_ONLY"]
    new = [parameter for parameter in now if parameter not in released]
    all_kept = now[: len(positional)] == positional and all(parameter in now for parameter in released)
    return all_kept and all(default != "required" for _, _, default in new)


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    return interface(tmp_path_factory.mktemp("release"))


@pytest.mark.parametrize("file", sorted(FIXTURES.glob("releases/*.json")), ids=lambda file: file.stem)
def test_every_released_name_flag_and_default_stays(file, today):
    released = json.loads(file.read_text())
    assert released["names"].keys() - today["names"].keys() == set()
    called = {name: parameters for name, parameters in released["names"].items() if parameters is not None}
    assert [name for name in called if not takes_the_same_calls(today["names"][name], called[name])] == []
    for command, flags in released["flags"].items():
        assert {*flags} <= {*today["flags"][command]}, command
    assert {key: today["values"][key] for key in released["values"]} == released["values"] | CORRECTED


if __name__ == "__main__":
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch, contextlib.redirect_stdout(io.StringIO()):
        parts = interface(Path(scratch))
    lines = {name: ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in p.items()) for name, p in parts.items()}
    print("{" + ",\n".join(f'"{name}": {{\n{text}\n}}' for name, text in lines.items()) + "}")
