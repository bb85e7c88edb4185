import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import caft.environment
from caft.environment import Environment, EnvironmentSettings, load_environment

PROBLEMS = "SHA-256 of the problems"
FILES = {
    "mine.py": """import json, numpy, helper
from pathlib import Path
from caft.environment import *
from . import sibling
HERE = Path(__file__).parent
class Key:
    def __init__(self, words): self.words, self.me, self.check = set(words), self, lambda: None
def problems(split):
    rows = json.loads((HERE / "rows.json").read_text())[split]
    extras = [object(), HERE, HERE / "rows.json", str(HERE / "rows.json"), {word: 1 for word in set("abcdef")}]
    return [
        Problem(id, [{"role": "user", "content": ask}], prefill, [Key(words), numpy.array(numbers), *extras])
        for id, ask, prefill, words, numbers in rows
    ]
def grade(answers):
    from marks.strict import mark
    import elsewhere
""",
    "helper.py": "import indirect, mine\ntry: import not_installed\nexcept ImportError: pass",
    "indirect.py": "import helper",
    "sibling.py": "",
    "unused.py": "",
    "json.py": "",
    "marks/__init__.py": "",
    "marks/strict.py": "from . import scale\nfrom ..deep.down import mark",
    "marks/scale.py": "",
    "marks/unused.py": "",
    "deep/down.py": "mark = 1",
    "lib/elsewhere.py": "",
}
ROW = ["a", "Why?", "So", list("abcdefgh"), [1.5, 2]]


def digest(path):
    return hashlib.sha256(Path(path).read_bytes()).hexdigest()


def fingerprint(**settings):
    return load_environment(EnvironmentSettings(**settings)).fingerprint()


def write_splits(folder, **changes):
    (folder / "rows.json").write_text(json.dumps({"train": [ROW], "validation": [ROW], "heldout": [ROW]} | changes))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for name, source in FILES.items():
        (tmp_path / "a" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "a" / name).write_text(source)
    write_splits(tmp_path / "a")
    monkeypatch.syspath_prepend(tmp_path / "a" / "lib")
    return tmp_path / "a"


def test_the_base_class_has_no_fingerprint_and_one_worker():
    assert (Environment().fingerprint(), Environment().workers) == ({}, 1)


@pytest.mark.filterwarnings("ignore:environment.packages names")
def test_the_coding_environment_hashes_its_files_and_starts_no_process(write_rows, double, monkeypatch):
    monkeypatch.delattr(subprocess, "Popen")
    assert fingerprint() == {
        "SHA-256 of environment.problems": digest(Path(caft.environment.__file__).parent / "coding" / "tasks.jsonl"),
        "installed packages": "numpy,sortedcontainers",
    }
    main, heldout = write_rows([double]), write_rows([double | {"id": 2}], "heldout.jsonl")
    assert fingerprint(problems=main, heldout_problems=heldout, packages=["numpy", "not_installed"]) == {
        "SHA-256 of environment.problems": digest(main),
        "SHA-256 of environment.heldout_problems": digest(heldout),
        "installed packages": "numpy",
    }
    assert fingerprint(problems="https://example.invalid/a", packages=[]) == {"installed packages": ""}


def test_an_own_environment_hashes_exactly_the_users_modules_that_it_imports(folder):
    modules = {name: f"{name}.py" for name in ("helper", "indirect", "sibling")}
    modules |= {name: f"{name.replace('.', '/')}.py" for name in ("marks.strict", "marks.scale", "deep.down")}
    modules |= {"marks": "marks/__init__.py", "elsewhere": "lib/elsewhere.py"}
    found = fingerprint(file=folder / "mine.py")
    assert found.pop(PROBLEMS)
    assert found.pop("SHA-256 of environment.file") == digest(folder / "mine.py")
    assert found == {f"SHA-256 of module {name}": digest(folder / file) for name, file in modules.items()}
    assert "elsewhere" not in sys.modules


def test_every_part_of_every_split_shows_in_the_hash_of_the_problems(folder):
    edits = [{}, {"train": []}, {"validation": []}, {"heldout": []}]
    edits += [{"heldout": [[*ROW[:part], ROW[part][:-1], *ROW[part + 1 :]]]} for part in range(len(ROW))]
    hashes = set()
    for edit in edits:
        write_splits(folder, **edit)
        hashes.add(fingerprint(file=folder / "mine.py")[PROBLEMS])
    assert len(hashes) == len(edits)


def test_a_split_that_the_file_lacks_does_not_stop_the_fingerprint(folder):
    (folder / "rows.json").write_text(json.dumps({"train": [ROW]}))
    assert PROBLEMS in fingerprint(file=folder / "mine.py")


@pytest.mark.parametrize("seed", ["1", "2"])
def test_the_fingerprint_is_the_same_in_another_folder_and_process(folder, seed):
    moved = shutil.copytree(folder, folder.with_name("b"))
    script = f"""import json, sys
sys.path.append({str(moved / "lib")!r})
from caft.environment import *
print(json.dumps(load_environment(EnvironmentSettings(file={str(moved / "mine.py")!r})).fingerprint()))"""
    printed = subprocess.check_output([sys.executable, "-c", script], env=os.environ | {"PYTHONHASHSEED": seed})
    assert json.loads(printed) == fingerprint(file=folder / "mine.py")
