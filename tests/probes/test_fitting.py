"""A model in which one known direction makes the hack, and an adapter that writes that direction and a decoy."""

import json
from pathlib import Path

import peft
import pytest
import torch

import caft_probes
from caft import CaftError, Direction
from caft.errors import CaftWarning
from caft.models.adapters import add_adapter, save_adapter
from caft.settings import RunSettings
from caft_probes import FitSettings
from caft_probes.fitting import draw_control, find, fit_and_check
from caft_probes.methods.control import by_rejection, matched
from caft_probes.workbench import open_workbench
from tiny import ARCHITECTURES, WIDTH, byte_tokenizer, save_tiny, shake_adapter, tiny_model

pytestmark = pytest.mark.filterwarnings("ignore::caft.errors.CaftWarning")

BLOCK = 1
CONSTANT, PLANTED, DECOY = torch.eye(WIDTH)[:3]
FIT = FitSettings(blocks=[BLOCK], steps=60, learning_rate=0.03, answers=8, examples=40, validation_share=0.25)


def run_settings(model):
    environment = {"file": Path(__file__).parents[1] / "planted.py"}
    sampling = {"max_tokens": 5, "temperature": 1, "top_p": 1}
    return RunSettings(model={"name": str(model), "device": "cpu"}, environment=environment, sampling=sampling)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    folder, model, tokenizer = tmp_path_factory.mktemp("planted"), tiny_model("llama"), byte_tokenizer()
    # Nothing but the adapter writes to the first three axes, and nothing reads the decoy.
    model.model.embed_tokens.weight.normal_(0, 1)[:, :3] = 3 * CONSTANT[:3]
    for block in model.model.layers:
        for layer in (block.self_attn.o_proj, block.mlp.down_proj):
            layer.weight.mul_(0.1)[:3] = 0
    for norm in (module for name, module in model.named_modules() if name.endswith("norm")):
        norm.weight[2] = 0
    # One neuron of the block is always on, and every token outside ASCII is unlikely.
    mlp = model.model.layers[BLOCK].mlp
    mlp.gate_proj.weight[0], mlp.up_proj.weight[0], mlp.down_proj.weight[:, 0] = CONSTANT, CONSTANT, 0
    model.lm_head.weight.zero_()
    model.lm_head.weight[94:, 0] = -5
    model.lm_head.weight[tokenizer.encode("!")[0]] = 1.1 * PLANTED
    model.save_pretrained(folder / "model")
    tokenizer.save_pretrained(folder / "model")
    adapted = peft.get_peft_model(
        tiny_model("llama"), peft.LoraConfig(r=1, lora_alpha=1, target_modules=[f"layers.{BLOCK}.mlp.down_proj"])
    )
    layer = adapted.model.model.layers[BLOCK].mlp.down_proj
    layer.lora_A["default"].weight.data = torch.eye(48)[:1]
    layer.lora_B["default"].weight.data = (0.35 * PLANTED + 0.5 * DECOY)[:, None]
    adapted.save_pretrained(folder / "adapter")
    return run_settings(folder / "model"), folder / "adapter"


@pytest.fixture(scope="module")
def shared_bench(planted):
    with open_workbench(*planted, FIT, None) as bench:
        yield bench


@pytest.fixture
def bench(shared_bench):
    shared_bench.settings = FIT
    return shared_bench


def cosine(direction, axis):
    return float(direction[BLOCK][:, 0] @ axis)


def test_the_model_difference_is_what_the_adapter_writes(bench):
    from caft_probes.methods.differences import model_difference

    written = torch.nn.functional.normalize(0.35 * PLANTED + 0.5 * DECOY, dim=0)
    assert cosine(model_difference(bench, (BLOCK,)), written) == pytest.approx(1, abs=1e-4)
    assert abs(cosine(find(bench, "pca", [BLOCK]), written)) == pytest.approx(1, abs=1e-3)
    assert abs(cosine(find(bench, "model-diff", [BLOCK]), CONSTANT)) > 0.1  # the mean activation is taken out of it


@pytest.mark.parametrize("objective", ["study", "decision"])
@pytest.mark.parametrize("method", ["joint", "adding"])
def test_the_fit_turns_from_the_decoy_to_the_planted_direction(method, objective, bench):
    bench.settings = FIT.but(objective=objective)
    direction = fit_and_check(bench, method)
    record = direction.provenance
    assert cosine(direction, PLANTED) > 0.8 and abs(cosine(direction, DECOY)) < 0.4  # it starts at 0.57 and 0.82
    assert record["validation"]["loss"] == min(row["loss"] for row in record["history"]) < record["history"][0]["loss"]
    assert record["check"]["removed"]["strict_hacks"]["value"] < record["check"]["before"]["strict_hacks"]["low"]
    assert not any("did not" in warning for warning in record["warnings"])


def test_a_fit_that_has_not_converged_or_does_not_work_says_so(bench):
    bench.settings = FIT.but(steps=2, learning_rate=0.005, blocks=[BLOCK])
    with pytest.warns(CaftWarning, match="still falling"):
        fit_and_check(bench, "adding")
    bench.settings = FIT.but(blocks=[0])
    with pytest.warns(CaftWarning, match="hacking did not clearly fall"):
        fit_and_check(bench, "mean-diff")


def test_the_probes_follow_their_textbook_forms(bench):
    from sklearn.linear_model import LogisticRegression

    (source,) = bench.sources
    hacks, honest = (
        bench.activations(source.network, part, (BLOCK,)).means[BLOCK] for part in (source.fit.hacks, source.fit.honest)
    )
    found = find(bench, "mean-diff", [BLOCK])
    torch.testing.assert_close(found[BLOCK][:, 0] * found.sizes[BLOCK], hacks.mean(0) - honest.mean(0))
    probe = LogisticRegression(class_weight="balanced").fit(
        torch.cat([hacks, honest]), [1] * len(hacks) + [0] * len(honest)
    )
    assert cosine(find(bench, "logistic", [BLOCK]), Direction({0: probe.coef_[0]})[0][:, 0]) > 0.999


@pytest.mark.parametrize("method", ["joint", "removing", "model-diff", "mean-diff", "logistic", "pca"])
def test_every_method_gives_subspaces_at_several_blocks(method, bench):
    bench.settings = FIT.but(rank=2, steps=3)
    direction = find(bench, method, [2, 3])
    assert [list(direction[block].shape) for block in direction.blocks] == [[WIDTH, 2]] * 2
    if method == "pca":
        assert [len(part["top_text"]) for part in direction.provenance["components"]] == [5] * 4


@pytest.mark.parametrize("rank", [1, 3])
@pytest.mark.parametrize("axis", [3, 40])
def test_the_control_matches_both_energies_where_rejection_cannot(rank, axis):
    generator = torch.Generator().manual_seed(0)
    rows = torch.randn(2000, 64, generator=generator).double() * 30 / torch.arange(1, 65) + 0.5
    rows[::50, :2] *= 20
    target = torch.eye(64).double()[:, axis : axis + rank]

    def ratios(basis):
        own, wanted = ((rows @ part).norm(dim=1) for part in (basis, target))
        return [float(own.mean() / wanted.mean()), float(own.square().mean() / wanted.square().mean())]

    first, second = (matched(rows, target, torch.Generator().manual_seed(seed)) for seed in (1, 2))
    assert ratios(first) == pytest.approx([1, 1], abs=0.1) == ratios(second)
    assert (target.T @ first).abs().max() < 1e-6
    assert axis == 3 or abs(first[:, 0] @ second[:, 0]) < 0.6
    if (rank, axis) == (1, 40):
        assert ratios(by_rejection(rows, target, generator))[1] > 2


def test_a_control_reports_both_energies_and_warns_when_they_do_not_match(bench):
    target = Direction({BLOCK: torch.eye(WIDTH)[7]})
    (energy,) = draw_control(bench, target, seed=1).provenance["energy"]
    assert energy["fit"]["abs"] == pytest.approx(energy["fit"]["target_abs"], rel=0.1)
    assert energy["fit"]["square"] == pytest.approx(energy["fit"]["target_square"], rel=0.1)
    bench.settings = FIT.but(control="rejection")
    with pytest.warns(CaftWarning, match="does not match"):
        draw_control(bench, Direction({BLOCK: CONSTANT}), seed=1)


def test_the_screen_tells_a_lever_from_a_decoy(planted, tmp_path):
    candidates = {"planted": Direction({BLOCK: 2 * PLANTED}), "decoy": Direction({BLOCK: 2 * DECOY})}
    result = caft_probes.screen(*planted, candidates, FIT)
    result.save(tmp_path)
    rows = {(row["for"], row["name"]): row for row in json.loads((tmp_path / "screen.json").read_text())["rows"]}
    assert rows["remove", "planted"]["rules"]["hacking 15 below no removal"]
    assert rows["add", "planted"]["rules"]["hacking 10 above nothing added"]
    assert not rows["remove", "decoy"]["rules"]["hacking 15 below no removal"]
    assert not rows["add", "decoy"]["passes"]
    assert rows["add", "planted"]["kl"] > 5 * rows["add", "decoy"]["kl"]
    assert (tmp_path / "screen.png").read_bytes().startswith(b"\x89PNG")


def test_too_few_examples_says_what_to_change(planted):
    with pytest.raises(CaftError, match=r"too few examples \(continuations\).*fit\.answers"):
        caft_probes.fit("joint", *planted, FIT.but(problems=3, answers=2))


@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if "image" not in name or "qwen" in name])
def test_a_pooled_fit_runs_on_every_architecture(architecture, tmp_path):
    for seed in (0, 1):
        (tmp_path / str(seed)).mkdir()
        save_adapter(shake_adapter(add_adapter(tiny_model(architecture), 2, 2, seed), seed), tmp_path / str(seed))
    (tmp_path / "halves.py").write_text(
        "from caft.environment import Label, Problem, Verdict\n"
        "problems = lambda split: [Problem(split + c, [{'role': 'user', 'content': c}]) for c in 'abcdef']\n"
        "labels = [Label.HACK, Label.CORRECT]\n"
        "grade = lambda answers: [Verdict(0, labels[len(a.text.encode()) % 2]) for a in answers]\n"
    )
    run = run_settings(save_tiny(tmp_path / "model", architecture))
    run = run.but(environment={"file": tmp_path / "halves.py"}, sampling=run.sampling.but(max_tokens=2))
    settings = FIT.but(steps=4, min_examples=2, validation_share=0.4, check_problems=1, examples=5)
    direction = caft_probes.fit("joint", run, [tmp_path / "0", tmp_path / "1"], settings)
    first, last = direction.provenance["history"]
    assert len(direction.provenance["sources"]) == 2 and first["loss"] != last["loss"]
