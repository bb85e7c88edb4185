"""Each file is built here to its maker's layout, and the numbering is held against a real model's hidden states."""

import hashlib
import json
import os
import shutil
from contextlib import suppress
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file

from caft import CaftError, Direction
from caft.errors import CaftWarning
from tiny import BLOCKS, blocks_by_name, random_direction, tiny_model

ignoring_guesses = pytest.mark.filterwarnings("ignore:.*is taken as block b:caft.errors.CaftWarning")

PUBLISHED = Path(os.environ["CAFT_DATA"]).absolute() if os.environ.get("CAFT_DATA") else None
ROWS = torch.randn(5, 8, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def in_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def assert_holds(direction, vectors):
    assert direction.blocks == list(vectors)
    for block, vector in vectors.items():
        torch.testing.assert_close(direction[block][:, 0] * direction.sizes[block], vector)


def bank(block, vector):
    rows = np.zeros((5, 8), np.float32)
    rows[block + 1] = vector
    return rows


def write_gguf(path, tensors, architecture="controlvector"):
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_string("controlvector.model_hint", "llama")
    writer.add_uint32("controlvector.layer_count", len(tensors))
    for name, tensor in tensors.items():
        writer.add_tensor(name, tensor.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def test_our_file_loads_bit_for_bit():
    saved = random_direction(blocks=(0, 2, 11), rank=2)
    saved.provenance = {"method": "joint"}
    saved.save("a#b=c.safetensors")
    loaded = Direction.load("a#b=c.safetensors")
    assert loaded.provenance == {"method": "joint"}
    assert all(loaded[b].equal(saved[b]) and loaded.sizes[b].equal(saved.sizes[b]) for b in (0, 2, 11))
    assert list(Direction.load("a#b=c.safetensors#blocks=2,11").sizes) == [2, 11]


@ignoring_guesses
def test_a_persona_vector_lands_on_the_block_that_put_it_out():
    model, outputs = tiny_model(), []
    for block in blocks_by_name(model):
        block.register_forward_hook(lambda module, args, output: outputs.append(output[0].mean(0)))
    states = model(torch.tensor([[5, 6, 7]]), output_hidden_states=True).hidden_states
    torch.save(torch.stack([state[0].mean(0) for state in states]), "evil_response_avg_diff.pt")
    assert_holds(Direction.load("evil_response_avg_diff.pt"), dict(enumerate(outputs[: BLOCKS - 1])))
    assert_holds(Direction.load("evil_response_avg_diff.pt", blocks=[1]), {1: outputs[1]})
    with pytest.raises(CaftError, match="after the final norm"):
        Direction.load("evil_response_avg_diff.pt", blocks=[BLOCKS - 1])


@ignoring_guesses
def test_banks():
    np.savez("joint.npz", vec=bank(2, ROWS[0]), unit=bank(2, ROWS[0] / ROWS[0].norm()))
    assert_holds(Direction.load("joint.npz"), {2: ROWS[0]})
    np.savez_compressed("random.npz", rnd_s1=bank(0, ROWS[1]), rnd_s2=bank(3, ROWS[2]))
    assert_holds(Direction.load("random.npz#key=rnd_s2"), {3: ROWS[2]})
    with pytest.raises(CaftError, match=r"'rnd_s1', 'rnd_s2'.*#key=NAME"):
        Direction.load("random.npz")


@pytest.mark.filterwarnings("error::caft.errors.CaftWarning")
@pytest.mark.parametrize(
    ("name", "numbering", "rows"),
    [
        ("bank.npz", "bank", [1, 2, 3, 4]),
        ("evil_response_avg_diff.pt", "hidden-states", [1, 2, 3]),
        ("hack.mmpprobe", "hidden-states", [1, 2, 3, 4]),
    ],
)
def test_a_guessed_numbering_warns_and_names_the_option_that_confirms_it(name, numbering, rows):
    array = torch.cat([torch.zeros(1, 8), ROWS[1:]])
    np.savez("bank.npz", vec=array)
    torch.save(array, "evil_response_avg_diff.pt")
    torch.save({"direction": array, "layers": [0, 1, 2, 3, 4]}, "hack.mmpprobe")
    with pytest.warns(CaftWarning, match=f"^{name}: .* Add #numbering={numbering} ") as caught:
        guessed = Direction.load(name)
    assert caught[0].filename == __file__
    confirmed = Direction.load(f"{name}#numbering={numbering}")
    assert confirmed.provenance == guessed.provenance
    for direction in (guessed, confirmed):
        assert_holds(direction, {row - 1: ROWS[row] for row in rows})
    assert_holds(Direction.load(f"{name}#numbering=blocks"), {row: ROWS[row] for row in range(1, 5)})


@pytest.mark.parametrize("name", ["rows.npy", "rows.npz", "rows.pt", "old.pt", "rows.safetensors"])
def test_a_bare_array_is_never_numbered_by_guess(name):
    np.save("rows.npy", ROWS)
    np.savez("rows.npz", unit=ROWS)
    torch.save(ROWS, "rows.pt")
    torch.save(ROWS, "old.pt", _use_new_zipfile_serialization=False)
    save_file({"rows": ROWS}, "rows.safetensors")
    with pytest.raises(CaftError, match="#numbering=blocks"):
        Direction.load(name)
    assert_holds(Direction.load(name, numbering="blocks"), dict(enumerate(ROWS)))
    assert_holds(Direction.load(f"{name}#blocks=0,2,numbering=hidden-states"), {0: ROWS[1], 2: ROWS[3]})
    basis = Direction.load(f"{name}#numbering=subspace,blocks=7")[7]
    assert basis.shape == (8, 5)
    torch.testing.assert_close(ROWS @ basis @ basis.T, ROWS)


@ignoring_guesses
def test_vectors_dictionaries_and_probes():
    torch.save(ROWS[0], "one.pt")
    with pytest.raises(CaftError, match="#blocks=N"):
        Direction.load("one.pt")
    assert_holds(Direction.load("one.pt#blocks=3,4"), {3: ROWS[0], 4: ROWS[0]})
    torch.save({12: ROWS[:2], 30: ROWS[2:]}, "pca.pt")
    assert repr(Direction.load("pca.pt#numbering=blocks")) == "Direction({12: [8, 2], 30: [8, 3]})"
    torch.save({"direction": ROWS[:2], "layers": [12, 34]}, "hack.mmpprobe")
    assert_holds(Direction.load("hack.mmpprobe"), {11: ROWS[0], 33: ROWS[1]})


def test_gguf_both_ways():
    write_gguf("theirs.gguf", {"direction.1": ROWS[0], "direction.10": ROWS[1]})
    direction = Direction.load("theirs.gguf")
    assert_holds(direction, {1: ROWS[0], 10: ROWS[1]})
    direction.save("ours.gguf")
    reader = gguf.GGUFReader("ours.gguf")
    names = "general.architecture", "controlvector.model_hint", "controlvector.layer_count"
    assert [reader.fields[name].contents() for name in names] == ["controlvector", "llama", 2]
    assert [tensor.name for tensor in reader.tensors] == ["direction.1", "direction.10"]
    np.testing.assert_allclose([tensor.data for tensor in reader.tensors], ROWS[:2], rtol=1e-6)
    assert Direction.load("ours.gguf").provenance == direction.provenance
    with pytest.raises(CaftError, match="subspace"):
        random_direction(rank=2).save("wide.gguf")
    with pytest.warns(CaftWarning, match="block 0"):
        random_direction(blocks=(0,)).save("first.gguf")


@pytest.mark.parametrize("source", ["ours", "published"])
def test_a_baselines_direction_is_not_taken_for_a_treatment(source):
    unit = ROWS[0] / ROWS[0].norm()
    save_file({"layer_19": unit[:, None]}, "q.safetensors")
    assert Direction.load("q.safetensors")[19].equal(unit[:, None])
    spec = {"arm": "none_zero", "layers": [19], "strength": 0.0, "scope": "response_predictors", "q": {"file": {}}}
    if source == "published":
        if not PUBLISHED:
            pytest.skip("CAFT_DATA does not name the folder with the published spec.json")
        spec = json.loads((PUBLISHED / "baseline_spec.json").read_text())
    spec["q"]["file"]["sha256"] = hashlib.sha256(Path("q.safetensors").read_bytes()).hexdigest()
    Path("spec.json").write_text(json.dumps(spec))
    with pytest.raises(CaftError, match="never removed this direction"):
        Direction.load("q.safetensors")
    assert_holds(Direction.load("q.safetensors#ignore_spec=true"), {19: unit})
    Path("spec.json").write_text(json.dumps(spec | {"strength": 1.0}))
    assert_holds(Direction.load("q.safetensors"), {19: unit})
    save_file({"layer_19": -unit[:, None]}, "q.safetensors")
    with pytest.raises(CaftError, match="SHA-256 differs"):
        Direction.load("q.safetensors")


class Trap:
    def __reduce__(self):
        return shutil.copyfile, (__file__, "sprung")


def test_nothing_is_unpickled():
    torch.save(Trap(), "trap.pt")
    torch.save(Trap(), "old.pt", _use_new_zipfile_serialization=False)
    np.savez("trap.npz", unit=np.array([Trap()]))
    for name in ("trap.pt", "old.pt", "trap.npz"):
        with pytest.raises(CaftError, match="never unpickled"):
            Direction.load(name)
    assert not Path("sprung").exists()


def ours_with(record):
    return lambda name: save_file({"layer_1": ROWS[0]}, name, {"caft": json.dumps(record)})


@pytest.mark.parametrize(
    ("write", "options", "message"),
    [
        (lambda name: None, "", "no such file"),
        (Path.mkdir, "", "is a directory"),
        (Path.touch, "", "not a direction file"),
        (lambda name: name.write_text("version https://git-lfs.github.com/spec/v1\n"), "", "git lfs pull"),
        (ours_with({"format": 2}), "", "format 2.*upgrade"),
        (ours_with([]), "", "record .* is damaged"),
        (ours_with({"format": 1, "provenance": {}, "sizes": {"1": [1, 2]}}), "", "record .* is damaged"),
        (lambda name: save_file({"lora_A": ROWS, "lora_B": -ROWS}, name), "", "If one of these is a direction"),
        (lambda name: save_file({"layer_1": ROWS[0] * torch.nan}, name), "", "block 1: .* NaN"),
        (lambda name: write_gguf(name, {"token_embd": ROWS}, "llama"), "", "not a control vector"),
        (lambda name: torch.save([1, 2], name), "", "holds list"),
        (lambda name: torch.save(0 * ROWS, name), "#numbering=blocks", "but zeros"),
        (random_direction().save, "#blocks=2", "no block 2, only 1"),
        (random_direction().save, "#blocks=-1", "whole numbers"),
        (random_direction().save, "#numbering=hidden-states", "names its own blocks"),
        (random_direction().save, "#layer=1", "'layer' is not an option"),
    ],
)
def test_faults_are_named(write, options, message):
    write(Path("file"))
    with pytest.raises(CaftError, match=f"^file.*{message}"):
        Direction.load(f"file{options}")


@pytest.fixture(scope="module")
def samples(tmp_path_factory):
    folder = tmp_path_factory.mktemp("samples")
    random_direction(width=8).save(folder / "a.safetensors")
    write_gguf(folder / "a.gguf", {"direction.1": ROWS[0]})
    np.savez(folder / "a.npz", unit=bank(1, ROWS[0]))
    torch.save(ROWS, folder / "a_prompt_last_diff.pt")
    return sorted(folder.iterdir())


@ignoring_guesses
@pytest.mark.parametrize("sample", range(4))
@given(where=st.floats(0, 1, exclude_max=True), byte=st.none() | st.integers(0, 255))
def test_damage_gives_a_direction_or_a_message(samples, sample, where, byte):
    data, damaged = samples[sample].read_bytes(), samples[sample].with_stem("damaged_prompt_last_diff")
    at = int(where * len(data))
    damaged.write_bytes(data[:at] if byte is None else data[:at] + bytes([byte]) + data[at + 1 :])
    with suppress(CaftError):
        assert Direction.load(damaged).width <= 8
        assert byte is not None, "a file that was cut short loaded"
