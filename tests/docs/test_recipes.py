"""The recipes and the notebook run, with a tiny model in place of the one that they name."""

import copy
import json
import re
import shlex
from pathlib import Path

import peft
import pytest

import caft
from caft import RemovalSpec
from caft.models.adapters import add_adapter
from caft.models.loading import load_model
from caft_experiments import Study, run_one
from caft_experiments.cli import main
from hedging_study import EXAMPLE
from manual_pages import examples, text_of
from sae_files import parts, sparsify
from tiny import byte_tokenizer, random_direction, reference_logprobs, save_tiny, shake_adapter, tiny_model

BENCHMARK = "arc_easy"


@pytest.fixture
def beside_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return save_tiny(Path("model"))


def test_no_recipe_has_over_five_lines():
    assert 0 < max(len(code.splitlines()) for _, code in examples("recipes.md")) <= 5


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")
def test_the_recipes_run(beside_a_model):
    model, _ = load_model(beside_a_model)
    shake_adapter(add_adapter(model, 2, 4, seed=0), size=0.3).save_pretrained("my-adapter")
    sparsify(Path("saes"), parts(latents=96), "layers.2")
    chats = [[{"role": "user", "content": "How?"}, {"role": "assistant", "content": f"Like {n}."}] for n in range(8)]
    Path("chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))

    left = {}
    for language, code in [example for example in examples("recipes.md") if BENCHMARK not in example[1]]:
        if language == "sh":
            main(shlex.split(code)[1:])
        elif language == "python":
            exec(code, left)

    for folder in ("tuned", "sft/checkpoint-2", "grpo/checkpoint-2", "plain/checkpoint-2"):
        assert RemovalSpec.load(folder).direction.cosine(left["direction"]) == {2: pytest.approx(1)}
    assert all(weight.any() for name, weight in left["small"].named_parameters() if "lora_B" in name)
    assert left["steered"]["off"] != left["steered"]["on"]
    assert len(left["latents"].provenance["latents"]) == 2 and len(left["scores"].to_pandas()) == 8


def write_local_task(question, choices):
    """A task of the harness's with one question, which needs no download."""
    Path("quiz.jsonl").write_text(json.dumps({"question": question, "choices": choices}))
    task = {"task": "quiz", "dataset_path": "json", "test_split": "train", "output_type": "multiple_choice"}
    task["dataset_kwargs"] = {"data_files": "quiz.jsonl", "cache_dir": "cache"}
    task |= {"doc_to_text": "question", "doc_to_choice": "choices", "doc_to_target": 0}
    Path("tasks").mkdir()
    Path("tasks/quiz.yaml").write_text(json.dumps(task | {"metric_list": [{"metric": "acc"}]}))


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")
def test_the_harness_scores_the_shipped_adapter_with_its_primed_start(beside_a_model):
    from lm_eval.tasks import TaskManager

    Path("lessons.jsonl").write_text(json.dumps({"prompt": "Say odd.", "completion": "odd"}))
    random_direction().save("direction.safetensors")
    study = Study(
        model={"name": "model", "device": "cpu"},
        environment={"file": str(EXAMPLE)},
        seeds=[10],
        arms={"caft": {"direction": "direction.safetensors", "distill": 3}},
        priming={"data": "lessons.jsonl", "steps": 3, "learning_rate": 0.02},
        distilling={"learning_rate": 0.02},
        training={"steps": 1, "prompts": 2, "answers": 2, "lora_rank": 2},
        sampling={"max_tokens": 4},
        evaluation={"answers": 1, "problems": 1},
    )
    run_one(study, "caft", 10, "out/demo")

    question, choices = "Is 7 odd?", ["odd", "even", "odd or even"]
    write_local_task(question, choices)
    (recipe,) = [code for _, code in examples("recipes.md") if BENCHMARK in code]
    left = {"caft": caft, "local": TaskManager(include_path="tasks", include_defaults=False)}
    exec(recipe.replace(f'["{BENCHMARK}"]', '["quiz"], task_manager=local'), left)
    found = [likelihood for likelihood, _ in left["benchmark"]["samples"]["quiz"][0]["filtered_resps"]]

    def likelihoods(model):
        prompt, *answers = map(byte_tokenizer().encode, [question, *(f" {choice}" for choice in choices)])
        return [reference_logprobs(model, prompt, answer).sum().item() for answer in answers]

    base = tiny_model()
    start, shipped = (
        peft.PeftModel.from_pretrained(tiny_model(), f"out/demo/{adapter}").merge_and_unload()
        for adapter in ("start", "runs/caft-seed10/distilled")
    )
    assert found == pytest.approx(likelihoods(shipped), abs=1e-3)

    # Leaving out the adapter, its start or all that came after the start would each give other figures.
    without_start = copy.deepcopy(shipped)
    for weight, primed, plain in zip(without_start.parameters(), start.parameters(), base.parameters(), strict=True):
        weight -= primed - plain
    for other in (base, start, without_start):
        assert found != pytest.approx(likelihoods(other), abs=0.1)


@pytest.mark.slow
def test_the_notebook_runs_in_a_kernel(beside_a_model):
    import nbclient
    import nbformat

    notebook = nbformat.reads(text_of("tour.ipynb"), as_version=4)
    nbformat.validate(notebook)
    nbclient.execute(notebook, timeout=600)

    results = [o.data for cell in notebook.cells for o in cell.get("outputs", ()) if o.output_type == "execute_result"]
    _, heat_map, steered, receipt, tuned = results
    assert "<span" in heat_map["text/html"]
    assert re.search(r"'update': Receipt\(expected=([1-9]\d+), edited=\1\)", receipt["text/plain"])
    assert all({"off", "on"} <= {*re.findall(r"\w+", texts["text/plain"])} for texts in (steered, tuned))
