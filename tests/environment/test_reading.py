import gzip
import json
import os
import tracemalloc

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
    lambda rows: "\n".join(json.dumps(row, indent=2) for row in rows),
    lambda rows: "".join(json.dumps(row) for row in rows),
]
ENCODINGS = ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-be"]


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
        (b'[\n{"a": 1},\n3]', "item 2: expected an object"),
        (b'[{"a": 1}, {"a": [{"b": 1, "b": 2}]}]', "field 'b' is given twice, as 1 and as 2"),
        (b'\n{\n"a": 1\n}\n{\n"a": 1, "a": 2\n}', "line 5: field 'a' is given twice"),
        (b'\n[\n{"a": 1},\n{"a": }]', "line 4: not valid JSON"),
        (b'[{"a": 1},\n]', "line 2: not valid JSON"),
        (b'[\n{"a": 1},\n{"a": 1}\n', "line 3: not valid JSON"),
        (b'[{"a": 1}]\n[{"a": 1}]', "line 2: not valid JSON .*Extra data"),
        (b'{"a": ' + b"[" * 1_000_000, "line 1: nested too deeply"),
        (b'{"a": ' + b"1" * 200_001 + b"}", "line 1: Exceeds the limit"),
        (gzip.compress(b'{"a": 1}\n' * 99, mtime=0)[:-9], "damaged or cut short"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_fault_names_its_line(tmp_path, content, message):
    (tmp_path / "rows").write_bytes(content)
    with pytest.raises(CaftError, match=f"rows.* {message}"):
        list(read_records(tmp_path / "rows"))


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("line", [1, 2, 3000])
def test_bytes_that_are_not_text_are_named_by_line(tmp_path, encoding, newline, line):
    text = f'{{"a": "é\u0a0a"}}{newline}' * (line - 1) + f'{{"a": "\udc80"}}{newline}{{}}'
    (tmp_path / "rows").write_bytes(text.encode(encoding, "surrogatepass"))
    with pytest.raises(CaftError, match=f"rows, line {line}: this is not UTF-"):
        list(read_records(tmp_path / "rows"))


def test_files_joined_with_cat_read_from_a_pipe():
    reader, writer = os.pipe()
    os.write(writer, gzip.compress('{"a": 1}\r\n'.encode("utf-16") + '{"a": 2}'.encode("utf-16")))
    os.close(writer)
    assert [record.fields for record in read_records(f"/dev/fd/{reader}")] == [{"a": 1}, {"a": 2}]
    os.close(reader)


def test_json_lines_are_streamed(tmp_path):
    (tmp_path / "rows").write_text((json.dumps({"text": "x" * 10_000}) + "\n") * 1000)
    tracemalloc.start()
    rows = sum(1 for _ in read_records(tmp_path / "rows"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert rows == 1000
    assert peak < 200_000


def test_a_large_array_on_one_line_is_read(tmp_path):
    rows = [{"id": number, "response": "x" * 1_000_000} for number in range(36)]
    (tmp_path / "rows").write_text(json.dumps(rows))
    assert [record.fields for record in read_records(tmp_path / "rows")] == rows


def test_the_limit_is_on_what_is_held_at_once(tmp_path, monkeypatch):
    monkeypatch.setattr("caft.reading.text.MAX_CHARACTERS", 100)
    (tmp_path / "rows").write_text('{"a": 1}\n' * 50)
    assert len(list(read_records(tmp_path / "rows"))) == 50
    with pytest.raises(CaftError, match="rows: larger than the limit of 100 characters"):
        read_text(tmp_path / "rows")
    (tmp_path / "rows").write_text("{}\n" + " " * 101)
    with pytest.raises(CaftError, match="rows, line 2: longer than the limit of 100 characters"):
        list(read_records(tmp_path / "rows"))


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_toml_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "study").write_bytes('name = """é\r\nb"""\r\n[a]\r\nb = 1\r\n'.encode(encoding))
    assert read_toml(tmp_path / "study") == {"name": "é\nb", "a": {"b": 1}}


def test_toml_faults_and_missing_files(tmp_path):
    (tmp_path / "study").write_text("a = 1\nb =")
    with pytest.raises(CaftError, match=r"study: not valid TOML.*line 2"):
        read_toml(tmp_path / "study")
    for deep in ("a." * 100 + "b = 1", "a." * 2000 + "b = 1", "a = " + "[" * 2000):
        (tmp_path / "study").write_text(deep)
        with pytest.raises(CaftError, match="study: nested too deeply"):
            read_toml(tmp_path / "study")
    with pytest.raises(CaftError, match="absent: no such file"):
        read_text(tmp_path / "absent")
    with pytest.raises(CaftError, match="a folder"):
        read_text(tmp_path)
