"""What is written into a folder of the user's choice replaces caft's own files, and no others."""

import errno
import itertools
import multiprocessing
import os
import resource
import signal
from pathlib import Path

import pytest
import safetensors.torch
import torch

from caft import CaftError
from caft.files import noticing_full_disk
from caft.outputs import Output
from caft.runs.folder import RunFolder

OLD = {"a.txt": "old a", "more/b.txt": "old b", "gone/c.txt": "old c"}
NEW = {"a.txt": "new a", "more/b.txt": "new b", "d.txt": "new d"}


def output(folder):
    return Output(folder, "notes", ["*.txt", "*/*.txt"])


def put(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def write(folder, files):
    with output(folder).writing() as new:
        put(new, files)


def contents(folder):
    files = [path for path in folder.rglob("*") if path.is_file() and path.parent.name != ".caft"]
    return {str(file.relative_to(folder)): file.read_text() for file in files}


def in_a_child(work):
    process = multiprocessing.get_context("fork").Process(target=work)
    process.start()
    process.join(60)
    return process.exitcode


def test_stale_files_go_and_the_users_stay(tmp_path):
    write(tmp_path, OLD | {"edited.txt": "caft's"})
    own = {"edited.txt": "mine now", "more/mine.txt": "mine"}
    put(tmp_path, own)
    write(tmp_path, NEW)
    assert contents(tmp_path) == NEW | own
    assert not (tmp_path / "gone").exists()


@pytest.mark.parametrize("name", ["d.txt", "more/b.txt"])
def test_a_file_of_the_users_in_the_way_is_refused_and_nothing_changes(tmp_path, name):
    write(tmp_path, OLD)
    put(tmp_path, {name: "mine"})
    for attempt in (output(tmp_path).check, lambda: write(tmp_path, NEW)):
        with pytest.raises(CaftError, match=f"{name} is in the way"):
            attempt()
    assert contents(tmp_path) == OLD | {name: "mine"}


def test_a_file_where_a_folder_is_needed_is_refused(tmp_path):
    put(tmp_path, {"more": "mine"})
    with pytest.raises(CaftError, match="more is in the way"):
        write(tmp_path, NEW)
    with pytest.raises(CaftError, match="more is a file, not a folder"):
        output(tmp_path / "more" / "deeper").check()
    assert [path.name for path in tmp_path.iterdir()] == ["more"]


def test_an_input_is_refused_though_caft_wrote_it(tmp_path):
    write(tmp_path, OLD)
    Output.of_file(tmp_path / "[a].txt").check([tmp_path / "a.txt"])
    with pytest.raises(CaftError, match="is an input"):
        output(tmp_path).check([tmp_path / "more" / ".." / "a.txt"])


def test_a_kill_at_any_rename_locks_nobody_out_and_leaves_nothing(tmp_path):
    def write_until(call, folder):
        calls, replace = itertools.count(1), Path.replace
        Path.replace = lambda *paths: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == call else replace(*paths)
        write(folder, NEW)

    for call in range(1, 8):  # The list is renamed four times, and each of three files once.
        folder = tmp_path / str(call)
        write(folder, OLD)
        assert in_a_child(lambda: write_until(call, folder)) == -signal.SIGKILL  # noqa: B023
        output(folder).check()
        write(folder, {"a.txt": "last"})
        assert contents(folder) == {"a.txt": "last"}
        assert not list(folder.rglob("*.partial"))


def test_safetensors_own_error_for_a_full_disk_becomes_an_os_error(tmp_path):
    def save():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))
        with pytest.raises(OSError) as raised, noticing_full_disk():
            safetensors.torch.save_file({"weights": torch.zeros(100)}, tmp_path / "file")
        assert raised.value.errno == errno.EFBIG

    assert in_a_child(save) == 0
    with pytest.raises(CaftError, match="another"), noticing_full_disk():
        raise CaftError("another error")


@pytest.mark.parametrize("name", ["run.json", "metrics.jsonl", "checkpoints/step-100/model.pt"])
def test_a_run_does_not_begin_among_another_trainers_files(tmp_path, name):
    put(tmp_path, {"notes.txt": "mine"})
    RunFolder(tmp_path).check_is_free()
    put(tmp_path, {name: "{}"})
    with pytest.raises(CaftError, match=f"{name} is in the way"):
        RunFolder(tmp_path).check_is_free()


def test_an_old_checkpoint_with_a_file_of_the_users_is_not_deleted(tmp_path):
    run = RunFolder(tmp_path)
    for step in range(1, 5):
        with run.saving_checkpoint(step, last=False, keep=()) as folder:
            put(folder, {"weights": "caft's"})
        if step == 1:
            put(run.checkpoint(1), {"scores/notes.txt": "mine"})
    assert run.checkpoint_steps() == [3, 4]
    assert [file.read_text() for file in tmp_path.rglob("notes.txt")] == ["mine"]
    assert len(list(tmp_path.rglob("weights"))) == 3
