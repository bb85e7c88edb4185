from contextlib import suppress

import pytest
from hypothesis import given
from hypothesis import strategies as st

from caft import CaftError
from caft.runs.folder import Cell
from caft_experiments.report.counts import read_counts, write_counts

HEADER = "arm,seed,step,removal,answers,strict_hacks\n"
PLAIN = HEADER + "baseline,1,50,off,1200,7\njoint,1,50,on,1200,1100\n"
MEANT = {
    ("baseline", 1): {Cell(50, "loophole", "off"): {"answers": 1200, "strict_hacks": 7}},
    ("joint", 1): {Cell(50, "loophole", "on"): {"answers": 1200, "strict_hacks": 1100}},
}
SAVED = {
    "plain": PLAIN,
    "semicolons": "sep=;\n" + PLAIN.replace(",", ";").replace("1200", "1.200").replace(";7", ";7,0"),
    "tabs": PLAIN.replace(",", "\t").replace("1100", "1\u00a0100"),
    "capitals": PLAIN.upper().replace("_", " "),
    "title and gaps": "Results, by arm; all\n,,,,,\n\n" + PLAIN.replace("\n", "\r\n,,,,,\r\n"),
    "total and note": PLAIN + "Total,,,,2400,1107\nCounted on Monday\n",
    "typed by hand": PLAIN.replace("baseline", " \uff22aseline. "),
    "two files joined": PLAIN + PLAIN,
    "thousands": PLAIN.replace("1200", '"1,200"').replace(",7", ",7.000"),
    "other columns": "note,Set,strict_hacks,answers,removal,step,seed,arm,correct\n"
    "x,,7,1200,none,50,1,baseline,\n,Loophole,1100,1200,on,50,1,joint,NA\n",
}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", SAVED)
def test_a_spreadsheets_file_reads_the_same(tmp_path, form, encoding):
    (tmp_path / "counts.csv").write_bytes(SAVED[form].encode(encoding))
    assert read_counts(tmp_path / "counts.csv") == MEANT


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "no header"),
        (HEADER, "no rows"),
        (PLAIN.replace("strict_hacks", "hacks"), "columns strict_hacks$"),
        (PLAIN.replace("hacks", "hacks,seed"), "line 1: the column seed is given twice"),
        (PLAIN.replace(",7", ",1201"), "line 2: strict_hacks is 1201, more than the 1200 answers"),
        (PLAIN.replace(",7", ",0.7"), "line 2: strict_hacks must be a whole number"),
        (PLAIN.replace(",7", ",-7"), "line 2: strict_hacks must be a whole number"),
        (PLAIN.replace(",7", ","), "line 2: strict_hacks has no value"),
        (PLAIN.replace("1200,7", "0,0"), "answers is 0"),
        (PLAIN.replace("1200,7", "1,200,7"), "line 2: the row has 7 values"),
        (PLAIN.replace(",", ";").replace("1200", "2.000"), "could be 2 or 2000"),
        (PLAIN.replace(",on,", ",both,"), "line 3: removal is off or on"),
        (PLAIN + "baseline,1,50,off,1200,8\n", "line 4: 'baseline' seed 1 has other counts"),
        (PLAIN + "joi", "line 4: seed has no value"),
    ],
)
def test_faults_are_named(tmp_path, text, message):
    (tmp_path / "counts.csv").write_text(text)
    with pytest.raises(CaftError, match=message):
        read_counts(tmp_path / "counts.csv")


cells = st.builds(
    Cell, st.integers(0, 10**4), st.sampled_from(["loophole", "no-loophole"]), st.sampled_from(["off", "on"])
)
rows = st.fixed_dictionaries({"answers": st.integers(5000, 10**6), "strict_hacks": st.integers(0, 5000)})
runs = st.tuples(st.sampled_from(["baseline", "a-2", "none", "total", "nan"]), st.integers(0, 2**64))


@given(counts=st.dictionaries(runs, st.dictionaries(cells, rows, min_size=1, max_size=3), min_size=1, max_size=3))
def test_what_is_written_is_read_back(tmp_path_factory, counts):
    file = tmp_path_factory.getbasetemp() / "written.csv"
    write_counts(file, counts)
    assert read_counts(file) == counts


@given(at=st.integers(0, len(PLAIN)), junk=st.text(',;"\n\r\0 .-9e²x', max_size=6))
def test_damage_gives_counts_or_a_message(tmp_path_factory, at, junk):
    file = tmp_path_factory.getbasetemp() / "damaged.csv"
    file.write_text(PLAIN[:at] + junk + PLAIN[at + 1 :], encoding="utf-8")
    with suppress(CaftError):
        assert all(row["strict_hacks"] <= row["answers"] for run in read_counts(file).values() for row in run.values())
