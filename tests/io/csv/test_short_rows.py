"""A row with too few fields is refused, unless nothing in it can have moved."""

import random

import polars as pl
import pytest

import linbayes as lb
from linbayes.io.csv import parse
from tests.io.helpers import read, saved
from tests.support import quick_and_long

ROWS = [[f"{at / 7:.3f}", f"{at * at % 11}.5", "ab"[at % 2]] for at in range(60)]
STYLES = {
    "plain": ",".join,
    "quoted": lambda row: ",".join(f'"{cell}"' for cell in row),
    "crlf": lambda row: ";".join(row) + "\r",
    "spaced quotes": lambda row: ", ".join(f'"{cell}"' for cell in row),
    "aligned": lambda row: "".join(f"{cell:>8}" for cell in row),
    "spare separator": lambda row: ",".join(row) + ",",
}


@pytest.fixture(autouse=True, params=[600, 10**6])
def run_size(request, monkeypatch):
    monkeypatch.setattr(parse, "_run_size", lambda _: request.param)


def lines(rows, style="plain"):
    return "".join(STYLES[style](row) + "\n" for row in rows)


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.parametrize("lost", [0, 1, 2])
@pytest.mark.parametrize("row", [0, 55])
def test_a_row_that_lost_a_field_is_named(style, lost, row, tmp_path):
    rows = [list(cells) for cells in ROWS]
    del rows[row][lost]
    path = saved(tmp_path, lines([["y", "x", "g"], *rows], style))
    with pytest.raises(lb.InputError, match=f"row {row + 1} has . fields"):
        read(path, "y")


@pytest.mark.parametrize("style", ["plain", "quoted", "crlf", "spaced quotes"])
def test_empty_cells_that_were_left_off_the_ends_are_read(style, tmp_path):
    rows = [
        row + [f"seen, or; not {at}"[: 30 if "quot" in style else 4]] * (at % 9 == 4)
        for at, row in enumerate(ROWS)
    ]
    path = saved(tmp_path, lines([["y", "x", "g", "extra"], *rows], style))
    assert read(path, "x") == [float(row[1]) for row in ROWS]
    assert read(path, "extra").count(None) == 53
    del rows[49][1]  # its remark would now pass for a level of g
    with pytest.raises(lb.InputError, match="row 50 has 3 fields"):
        read(saved(tmp_path, lines([["y", "x", "g", "extra"], *rows], style)), "y")


def test_numbers_that_could_be_of_the_next_column_are_refused(tmp_path):
    rows = [[y, x, y][: 3 - (at > 40)] for at, (y, x, _) in enumerate(ROWS)]
    with pytest.raises(lb.InputError, match="row 42 has 2 fields, and the header has 3"):
        read(saved(tmp_path, lines([["y", "x", "u"], *rows])), "y")


def test_a_column_that_no_row_reaches(tmp_path):
    rows = lines(row[:2] for row in ROWS)
    for header in "y,x,\n", "y,x,notes\n":
        assert len(read(saved(tmp_path, header + rows), "x")) == 60
    with pytest.raises(lb.InputError, match="row 1 has 2 fields"):
        read(saved(tmp_path, "id,y,x\n" + rows), "x")


@pytest.mark.parametrize(
    "end, message",
    [
        ("1.5,2", "row 61 .* cut off"),
        ('1.5,2,"a', "row 61 opens a quote"),
        ('1,2,"a\n', "row 61 opens"),
    ],
)
def test_a_last_line_that_was_cut_off(end, message, tmp_path):
    ragged = [row[: 2 + at % 2] for at, row in enumerate(ROWS)]
    for rows in ROWS, ragged:
        with pytest.raises(lb.InputError, match=message):
            read(saved(tmp_path, "y,x,g\n" + lines(rows) + end), "y")


def test_whole_rows_need_no_line_end_and_totals_may_be_short(tmp_path):
    for end in "1,2,a", "1,2,", '1,2,5" pipe':
        assert len(read(saved(tmp_path, "y,x,g\n" + lines(ROWS) + end), "y")) == 61
    with pytest.warns(lb.DataWarning, match="Total"):
        assert len(read(saved(tmp_path, "y,x,g\n" + lines(ROWS) + "Total,9"), "y")) == 60


@quick_and_long("repeats", (60,), (1000,))
def test_a_lost_field_never_moves_a_value(repeats, tmp_path):
    rng, n_read = random.Random(0), 0
    makers = [
        lambda: f"{rng.random():.4f}",
        lambda: rng.choice(["north", "south"]),
        lambda: rng.choice(["", "", f"call {rng.randrange(10**6)}"]),
        lambda: f"2024-01-{rng.randint(10, 28)}",
    ]
    for _ in range(repeats):
        columns = rng.choices(makers, k=rng.randint(2, 4))
        rows = [[str(at), *(make() for make in columns)] for at in range(50)]
        written = [",".join(row).rstrip(",").split(",") for row in rows]
        if rng.random() < 0.7 and len(row := rng.choice(written)) > 1:
            del row[rng.randrange(len(row) - 1)]
        names = list("pqrst"[: len(rows[0])])
        try:
            path = saved(tmp_path, lines([names, *written]))
            cells = [read(path, name, "text") for name in names]
        except lb.InputError:
            continue
        expected = pl.DataFrame(rows, orient="row")
        assert cells == [column.replace("", None).to_list() for column in expected]
        n_read += 1
    assert n_read > repeats / 8
