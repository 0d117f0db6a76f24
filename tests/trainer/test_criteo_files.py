"""Criteo files as people save them give the right samples, or a message with the cause and the line."""

import bz2
import gzip

import numpy as np
import pytest

from hashbag.data import text
from hashbag.data.samples import DataError
from tests.trainer.criteo_rows import HEADER, as_text, assert_same, make_rows, read, signed_log, write

ROWS = make_rows(60)


@pytest.fixture
def clean(tmp_path):
    return read(write(tmp_path / "clean.tsv", as_text(ROWS)))


@pytest.fixture(params=[1 << 20, 701], ids=["one block", "many blocks"])
def _block_size(request, monkeypatch):
    monkeypatch.setattr(text, "_BLOCK_BYTES", request.param)


def with_cell(row, column, cell):
    return [*row[:column], cell, *row[column + 1 :]]


def with_numbers(spell):
    return [[cell and spell(cell) for cell in row[:14]] + row[14:] for row in ROWS]


def test_samples_match_the_cells(clean):
    assert clean.labels.tolist() == [float(row[0]) for row in ROWS]
    np.testing.assert_allclose(clean.dense, [[signed_log(c) for c in row[1:14]] for row in ROWS], rtol=1e-6)
    tokens = [cell for row in ROWS for cell in row[14:]]
    ids = clean.ids.ravel().tolist()
    assert len(set(zip(tokens, ids, strict=True))) == len(set(tokens)) == len(set(ids))


def test_tokens_that_look_like_numbers_stay_distinct_and_negative_counts_finite(tmp_path):
    tokens = ["80000000", "ffffffff", "05e12345", "00000000", ""]
    rows = [with_cell(with_cell(ROWS[0], 14, token), 1, "-3") for token in tokens]
    samples = read(write(tmp_path / "test.tsv", as_text(rows)))
    assert len(set(samples.ids[:, 0].tolist())) == 5
    assert samples.dense[:, 0].tolist() == pytest.approx([-np.log(4)] * 5)


VARIANTS = {
    "commas and a header": as_text([HEADER, *ROWS], ","),
    "semicolons": as_text(ROWS, ";"),
    "bars": as_text(ROWS, "|"),
    "spaces after commas": as_text([HEADER, *ROWS], ", "),
    "CRLF": as_text(ROWS, end="\r\n"),
    "CR": as_text([HEADER, *ROWS], end="\r"),
    "no last line end": as_text(ROWS)[:-1],
    "byte-order mark": "\ufeff" + as_text(ROWS),
    "byte-order mark and header": "\ufeff" + as_text([HEADER, *ROWS], ","),
    "letter case": as_text([[name.swapcase() for name in HEADER], *ROWS], ","),
    "id column": as_text([["Id", *HEADER], *([str(n), *row] for n, row in enumerate(ROWS))], ","),
    "reversed columns": as_text([row[::-1] for row in [HEADER, *ROWS]], ","),
    "other names": as_text([[f"_{n}" for n in range(40)], *ROWS], ","),
    "numbers as names": as_text([[str(n) for n in range(40)], *ROWS], ","),
    "quotes": as_text([[f'"{cell}"' for cell in row] for row in [HEADER, *ROWS]], ","),
    "floats": as_text(with_numbers(lambda cell: cell + ".0")),
    "decimal commas": as_text(with_numbers(lambda cell: cell + ",00"), ";"),
    "NA": as_text([[cell or "NA" for cell in row] for row in ROWS]),
    "empty columns at both sides": as_text([["", *row, ""] for row in ROWS], ","),
    "blank rows": "\n" + as_text(ROWS[:9]) + "\n  \n\t\t\n" + "\t" * 39 + "\n" + as_text(ROWS[9:]) + "\n ",
    "title": 'Clicks, "week" 3\n\n' + as_text([HEADER, *ROWS], ","),
    "title padded by a spreadsheet": "Clicks" + ";" * 39 + "\r\n" + as_text(ROWS, ";", "\r\n"),
}


@pytest.mark.usefixtures("_block_size")
@pytest.mark.parametrize("variant", VARIANTS)
def test_a_variant_gives_the_samples_of_the_clean_file(tmp_path, clean, variant):
    assert_same(read(write(tmp_path / "variant.txt", VARIANTS[variant])), clean)


def test_files_of_different_forms_are_read_in_order(tmp_path, clean):
    (tmp_path / "a.tsv.gz").write_bytes(gzip.compress(as_text(ROWS[:20]).encode()))
    (tmp_path / "b.csv.bz2").write_bytes(bz2.compress(as_text([HEADER, *ROWS[20:59]], ",").encode()))
    write(tmp_path / "c.tsv", as_text(ROWS[59:]))
    assert_same(read(*sorted(tmp_path.glob("[abc].*"))), clean)


@pytest.mark.usefixtures("_block_size")
@pytest.mark.parametrize("end", ["\n", "\r\n"])
@pytest.mark.parametrize(
    ("bad_row", "message"),
    [
        (ROWS[0][:-1], "expected 40 cells, but found 39"),
        ([*ROWS[0], "x"], "expected 40 cells, but found 41"),
        (with_cell(ROWS[0], 0, ""), r"the label \(column 1\) is empty"),
        (with_cell(ROWS[0], 0, "2"), r"the label \(column 1\) is '2'"),
        (with_cell(ROWS[0], 3, "inf"), r"I3 \(column 4\) is 'inf'"),
        (with_cell(ROWS[0], 3, "1.382"), "I3 .* thousands separator"),
        (with_cell(ROWS[0], 3, "\x1b[2J"), r"I3 .* is '\\x1b\[2J'"),
    ],
)
def test_a_bad_row_is_reported_with_its_true_line(tmp_path, bad_row, message, end):
    rows = [["A title"], [], HEADER, *ROWS[:5], [], [" "], *ROWS[5:40], [], bad_row, [" "], *ROWS[40:]]
    with pytest.raises(DataError, match=f"bad.tsv, line 47: {message}"):
        read(write(tmp_path / "bad.tsv", as_text(rows, end=end)))


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no rows"),
        ([HEADER], "a header but no rows"),
        ([row[1:] for row in ROWS], "found 39 columns.*label seems to be missing"),
        ([row[1:] for row in [HEADER, *ROWS]], "no label column"),
        ([["7", *row] for row in ROWS], "found 41 columns.*add a header"),
        ([row[:-1] for row in [HEADER, *ROWS]], "no columns named C26"),
        ([[*row, row[1]] for row in [HEADER, *ROWS]], "2 columns named I1"),
        ([[" ".join(row)] for row in ROWS], "found 1 column,.*separated by"),
        ([ROWS[0][:2], *ROWS], "line 1: expected 40 cells, but found 2"),
        ([with_cell(ROWS[0], 0, "yes"), *ROWS], "line 1: the label"),
        ([ROWS[0], with_cell(ROWS[1], 20, '"a'), with_cell(ROWS[2], 20, 'b"'), *ROWS], "line 2: C7.*quote"),
        ([["Id", *HEADER], ['"1', *ROWS[0]], ['2"', *ROWS[1]]], "line 2: an unused cell.*quote"),
    ],
)
def test_an_unusable_file_is_refused_with_the_cause(tmp_path, rows, message):
    with pytest.raises(DataError, match=f"bad.tsv.*{message}"):
        read(write(tmp_path / "bad.tsv", as_text(rows)))


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("wide.tsv", as_text(ROWS).encode("utf-16"), "not UTF-8"),
        ("cut.tsv.gz", gzip.compress(as_text(ROWS * 50).encode())[:-200], "Truncated"),
        ("latin.tsv", as_text(ROWS).encode() + b"caf\xe9\n", "line 61: expected 40 cells"),
        ("long.tsv", as_text(ROWS * 9).encode() + b"x" * (3 << 20), "a line is longer than"),
    ],
    ids=["utf-16", "cut gzip", "latin-1", "endless line"],
)
def test_damaged_bytes_are_refused_with_the_cause(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name}.*{message}"):
        read(tmp_path / name)


def test_real_rows_with_an_id_column_and_crlf_equal_the_raw_ones(real_data):
    raw = read(real_data / "criteo-kaggle-10k.tsv")
    assert_same(read(real_data / "criteo-id-crlf-2k.csv"), raw[:1999])
    assert len(read(real_data / "criteo-header-200.csv")) == 200
    with pytest.raises(DataError, match="label seems to be missing"):
        read(real_data / "criteo-unlabelled-2500.csv")
