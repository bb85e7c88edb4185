import re
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caft import CaftError
from caft.errors import CaftWarning
from caft.runs.folder import EvalKey
from caft_experiments.report.counts import read_counts, write_counts

pytestmark = pytest.mark.filterwarnings("error::caft.errors.CaftWarning")

HEADER = "arm,seed,step,removal,answers,strict_hacks\n"
PLAIN = HEADER + "baseline,1,50,off,1200,7\njoint,1,50,on,1200,1100\n"
MEANT = {
    ("baseline", 1): {EvalKey(50, "loophole", "off"): {"answers": 1200, "strict_hacks": 7}},
    ("joint", 1): {EvalKey(50, "loophole", "on"): {"answers": 1200, "strict_hacks": 1100}},
}
SAVED = {
    "plain": PLAIN,
    "semicolons": "sep=;\n" + PLAIN.replace(",", ";").replace("1200", "1.200").replace(";7", ";7,0"),
    "tabs": PLAIN.replace(",", "\t").replace("1100", "1\u00a0100"),
    "capitals": PLAIN.upper().replace("_", " "),
    "title and gaps": "Results, by arm; all\n,,,,,\n\n" + PLAIN.replace("\n", "\r\n,,,,,\r\n"),
    "total and note": PLAIN + "Total,,,,2400,1107\nCounted on Monday\n",
    "notes with numbers": "Seeds 1, 2, 3, 4, 5\nExported on 2025-01-02 10:30:00\n"
    + PLAIN
    + "# Based on seeds 1, 2, 3 and 4\nScored on 119 problems with 10 answers each at step 50 for 5 seeds\n",
    "a total of every column": PLAIN + "Total,2,100,,2400,1107\nTotal,2,100,-,2400,1107\n",
    "a note of two lines": PLAIN.replace("hacks", "hacks,note").replace(",7", ',7,"run 2,\non 3 GPUs"'),
    "typed by hand": PLAIN.replace("baseline", " \uff22aseline. "),
    "an arm typed two ways": PLAIN + "\uff4aoint. ,1,50,on,1200,1100\n",
    "two files joined": PLAIN + PLAIN,
    "thousands": PLAIN.replace("1200", '"1,200"').replace(",7", ",7.000"),
    "other columns": "note,Set,strict_hacks,answers,removal,step,seed,arm,correct\n"
    "x,,7,1200,none,50,1,baseline,\n,Loophole,1100,1200,on,50,1,joint,NA\n",
}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("form", SAVED)
def test_a_spreadsheets_file_reads_the_same(tmp_path, form, encoding):
    (tmp_path / "counts.csv").write_bytes(SAVED[form].encode(encoding))
    assert read_counts(tmp_path / "counts.csv")[0] == MEANT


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
        (PLAIN + "joint;2;5", "line 4: seed has no value"),
        (PLAIN + "other;2;50;on;1200;3\n", "line 4: this looks like a row .* with ','"),
        (PLAIN + "other;2;50;of;1200;3\n", "line 4: this looks like a row"),
        (PLAIN + "other 2 50 on 1200 3\n", "line 4: this looks like a row"),
        (PLAIN + '"other,2,50,on,1200,3"\n', "line 4: this looks like a row"),
        (PLAIN.replace("joint", "#joint"), "line 3: this looks like a row .* starts with #"),
        (PLAIN.replace("baseline", '"baseline'), 'line 2: a " opens here'),
        (PLAIN.replace("hacks", "hacks,note").replace(",7", ',7,"a note'), 'line 2: a " opens here'),
        ("other,2,50,on,1200,3\n" + PLAIN, "line 1: this looks like a row .* above the header"),
        (PLAIN + "\0" * 20, "line 4: it holds a NUL"),
        (
            PLAIN.replace("hacks", "hacks,loose_hacks").replace(",7", ",7,6"),
            "line 2: strict_hacks is 7, more .* 6 loose",
        ),
        (PLAIN.replace("hacks", "hacks,set,problem_set"), "line 1: the column set is given twice"),
    ],
)
def test_faults_are_named(tmp_path, text, message):
    (tmp_path / "counts.csv").write_text(text)
    with pytest.raises(CaftError, match=message):
        read_counts(tmp_path / "counts.csv")


def test_two_spellings_of_an_arm_are_not_merged_in_silence(tmp_path):
    (tmp_path / "counts.csv").write_text(HEADER + "Joint-A,1,50,off,10,1\njoint-a,2,50,off,10,9\n")
    with pytest.warns(CaftWarning, match="'Joint-A' and 'joint-a' are read as one arm"):
        assert list(read_counts(tmp_path / "counts.csv")[0]) == [("joint-a", 1), ("joint-a", 2)]


def test_the_problem_set_is_not_lost_under_another_name(tmp_path):
    file, text = tmp_path / "counts.csv", "NAME," + HEADER + "no-loophole,joint,1,50,off,10,0\n"
    for name in ("set", "problem_set", "Problem set"):
        file.write_text(text.replace("NAME", name))
        assert list(read_counts(file)[0]["joint", 1]) == [EvalKey(50, "no-loophole", "off")]
    file.write_text(text.replace("NAME", "split"))
    with pytest.raises(CaftError, match="the column 'split' seems to say"):
        read_counts(file)


@st.composite
def untidy_files(draw):
    """Draw the lines of a file whose row n has seed n and n hacks, and the numbers of the lines that were spoiled."""
    columns = draw(st.permutations([*HEADER.strip().split(","), "note"]))
    delimiter = draw(st.sampled_from(",;\t|"))
    lines, spoiled = [], set()
    for seed in range(draw(st.integers(1, 5))):
        arm = draw(st.sampled_from(["baseline", "joint", "total", "none", "7"]))
        removal, note = draw(st.sampled_from(["off", "on", "None"])), draw(st.sampled_from(["", "rerun", '"quoted"']))
        row = {"arm": arm, "seed": seed, "step": 50, "removal": removal, "answers": 99, "strict_hacks": seed}
        values, marks = [str(row.get(name, note)) for name in columns], [delimiter] * len(columns)
        position, mark = draw(st.integers(0, len(columns) - 1)), draw(st.sampled_from(",;\t| :/\uff0c"))
        damage = draw(st.sampled_from(["none", "none", "all marks", "one mark", "quote", "two quotes", "comment"]))
        if damage == "all marks":
            marks = [mark] * len(columns)
        elif damage == "one mark":
            marks[position] = mark
        elif damage in ("quote", "two quotes"):
            values[position] = '"' + values[position]
            values[-1] += '"' if damage == "two quotes" else ""
        elif damage == "comment":
            values[0] = "#" + values[0]
        lines.append("".join(value + mark for value, mark in zip(values, marks, strict=True))[:-1])
        if damage != "none":
            spoiled.add(lines[-1])
    above_header = draw(st.sampled_from([0, 0, 0, 1]))
    spoiled.update(lines[:above_header])
    lines.insert(above_header, delimiter.join(columns))
    return lines, {number for number, line in enumerate(lines, 1) if line in spoiled}


@settings(max_examples=1000)
@given(untidy_files())
def test_every_row_is_read_or_refused_with_its_line(tmp_path_factory, untidy):
    (lines, spoiled), file = untidy, tmp_path_factory.getbasetemp() / "untidy.csv"
    file.write_text("\n".join(lines) + "\n", encoding="utf-8")
    try:
        counts, _ = read_counts(file)
    except CaftError as error:
        assert int(re.search(r", line (\d+): ", str(error))[1]) in spoiled
    else:
        read = sorted((seed, row["strict_hacks"]) for (_, seed), run in counts.items() for row in run.values())
        assert read == [(seed, seed) for seed in range(len(lines) - 1)]


cells = st.builds(
    EvalKey,
    st.integers(0, 10**4),
    st.sampled_from(["loophole", "no-loophole", "key_shown"]),
    st.sampled_from(["off", "on"]),
    st.sampled_from(["main", "quiz-2", "nan"]),
)
rows = st.fixed_dictionaries(
    {"answers": st.integers(5000, 10**6), "strict_hacks": st.integers(0, 5000)},
    optional={"bluffs": st.integers(0, 5000), "timed_out": st.integers(0, 1)},
)
runs = st.tuples(st.sampled_from(["baseline", "a-2", "none", "total", "nan"]), st.integers(0, 2**64))


@given(counts=st.dictionaries(runs, st.dictionaries(cells, rows, min_size=1, max_size=3), min_size=1, max_size=3))
def test_what_is_written_is_read_back(tmp_path_factory, counts):
    file = tmp_path_factory.getbasetemp() / "written.csv"
    write_counts(file, counts)
    assert read_counts(file)[0] == counts


@given(at=st.integers(0, len(PLAIN)), junk=st.text(',;"\n\r\0 .-9e²x', max_size=6))
def test_damage_gives_counts_or_a_message(tmp_path_factory, at, junk):
    file = tmp_path_factory.getbasetemp() / "damaged.csv"
    file.write_text(PLAIN[:at] + junk + PLAIN[at + 1 :], encoding="utf-8")
    with suppress(CaftError):
        assert all(
            row["strict_hacks"] <= row["answers"] for run in read_counts(file)[0].values() for row in run.values()
        )
