import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from caft.errors import CaftError
from caft.reading import read_json, read_records, read_text, read_toml

VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text(), lambda inner: st.lists(inner, max_size=3), max_leaves=5
)
ROWS = st.lists(st.dictionaries(st.text(max_size=5), VALUES, max_size=3), min_size=1, max_size=4)
FORMS = [
    lambda rows: "\n".join(json.dumps(row, ensure_ascii=False) for row in rows),
    lambda rows: "\n \n" + "".join(json.dumps(row) + "\n\n" for row in rows),
    lambda rows: json.dumps(rows, ensure_ascii=False),
    lambda rows: json.dumps(rows, indent=2),
]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"]


@given(ROWS, st.sampled_from(FORMS), st.sampled_from(ENCODINGS), st.sampled_from(["\n", "\r\n", "\r"]), st.booleans())
def test_however_rows_are_saved_they_read_the_same(tmp_path_factory, rows, form, encoding, newline, zipped):
    rows = [{"id": "\u2028\x85é😀"}, *rows]
    path = tmp_path_factory.getbasetemp() / "rows"
    content = form(rows).replace("\n", newline).encode(encoding)
    path.write_bytes(gzip.compress(content) if zipped else content)
    assert [record.fields for record in read_records(path)] == rows


@given(
    st.binary() | st.text('[]{}",: \n1aN').map(str.encode), st.sampled_from([b"", b"PAR1", b"\x1f\x8b", b"\xff\xfe"])
)
def test_any_bytes_give_a_result_or_a_message(tmp_path_factory, content, start):
    path = tmp_path_factory.getbasetemp() / "noise"
    path.write_bytes(start + content)
    for read in (read_json, read_toml, lambda path: list(read_records(path))):
        try:
            read(path)
        except CaftError as error:
            assert str(error).startswith(str(path))


def test_parquet_and_bare_nan(tmp_path):
    rows = [{"id": 1, "score": float("nan"), "tests": ["a"]}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "plain")
    (tmp_path / "zipped").write_bytes(gzip.compress((tmp_path / "plain").read_bytes()))
    (tmp_path / "json").write_text(json.dumps(rows[0]))
    for path in tmp_path.iterdir():
        assert [record.fields for record in read_records(path)] == [{"id": 1, "score": None, "tests": ["a"]}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b'{"a": 1}\n\n{"a": \n{"a": 1}\n', "line 3: not valid JSON"),
        (b'{"a": 1}\n{"a": "caf\xe9"}\n', "line 2: this is not UTF-8"),
        (b'{"a": 1, "a": 2}', "line 1: field 'a' is given twice"),
        (b'[\n{"a": 1},\n3]', "line 3, item 2: expected an object"),
        (b'[\n{"a": 1},\n{"a": 1}\n', "line 3: not valid JSON"),
        (b'[{"a": 1}]\n[{"a": 1}]', "line 2: not valid JSON"),
        (b'{"a": ' + b"[" * 101 + b"]" * 101 + b"}", "line 1: nested deeper than the limit"),
        (b'{"a": ' + b"[" * 1_000_000, "line 1: nested deeper than the limit"),
        (b'{"a": ' + b"1" * 5000 + b"}", "line 1: Exceeds the limit"),
        (gzip.compress(b" " * 2**20, mtime=0) * 33, "line 1: longer than the limit"),
        (gzip.compress(b'{"a": 1}\n' * 99, mtime=0)[:-9], "damaged or cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_names_its_line(tmp_path, content, message):
    (tmp_path / "rows").write_bytes(content)
    with pytest.raises(CaftError, match=f"rows.* {message}"):
        list(read_records(tmp_path / "rows"))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_toml_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "study").write_bytes('name = """é\r\nb"""\r\n[a]\r\nb = 1\r\n'.encode(encoding))
    assert read_toml(tmp_path / "study") == {"name": "é\nb", "a": {"b": 1}}


def test_toml_faults_and_missing_files(tmp_path):
    (tmp_path / "study").write_text("a = 1\nb = yes\n")
    with pytest.raises(CaftError, match=r"study, line 2: not valid TOML.*b = yes"):
        read_toml(tmp_path / "study")
    with pytest.raises(CaftError, match="absent: no such file"):
        read_text(tmp_path / "absent")
    with pytest.raises(CaftError, match="a folder"):
        read_text(tmp_path)
