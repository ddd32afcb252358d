"""Tables as people save them read like the clean file, or fail with the cause."""

import bz2
import csv
import gzip
import hashlib
import io
import json
import lzma
import math
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import samerun as sr
from samerun.config.loading import load_config
from samerun.readers import changes
from samerun.readers import text as decoding
from samerun.readers.splits import stratified_split
from samerun.readers.tables.features import encode, fit_features
from samerun.readers.tables.kinds import kind_of
from samerun.readers.tables.numbers import parse, read_numbers
from samerun.readers.tables.reading import read_table
from samerun.readers.tables.table import Table
from samerun.recipes.classify.recipe import build
from samerun.recipes.classify.tabular import one_hot

ROWS = [
    [
        str(i + 1),
        f"{30 + i * 1.25:g}" if i % 7 else "",
        str(2990 + 10 * (i % 9)),
        ["Nîmes", "Le Mans", "NA"][i % 3],
        ["thé", "café"][i % 2],
    ]
    for i in range(40)
]
HEADER = ["row id", "length", "mass", "town", "drink"]


def text(separator=",", rows=ROWS, header=HEADER, cell=str):
    return "".join(separator.join(row) + "\n" for row in [header, *([cell(value) for value in row] for row in rows)])


def edited(row, column, value):
    rows = [list(each) for each in ROWS]
    rows[row][column] = value
    return text(rows=rows)


def in_column(column, change, separator):
    return text(separator, [[*row[:column], row[column] and change(row[column]), *row[column + 1 :]] for row in ROWS])


def frame():
    return pd.read_csv(io.StringIO(text()))


def workbook():
    book, buffer = openpyxl.Workbook(), io.BytesIO()
    book.active.append(["Notes", "about the data"])
    sheet = book.create_sheet("data")
    for row in [
        ["Survey"],
        [],
        [None, *HEADER],
        *([None, *row] for row in frame().astype(object).fillna("").to_numpy().tolist()),
    ]:
        sheet.append(row)
    book.save(buffer)
    return buffer.getvalue()


def load(content, *settings):
    Path("table").write_bytes(content.encode() if isinstance(content, str) else content)
    parts = build(load_config("classify", ["data.train=table", "data.target=drink", *settings])[1])
    tensors = [tensor.squeeze(1).tolist() for part in ("train", "valid") for tensor in parts[part] or ()]
    return tensors, next(iter(parts["preprocessing"]["classes"].values()))


GERMAN = text(";", cell=lambda value: value.replace(".", ","))
VARIANTS = {
    "semicolons with decimal commas": GERMAN,
    "thousands points": GERMAN.replace(";30", ";3.0").replace(";2990", ";2.990"),
    "thousands commas": in_column(2, lambda value: f'"{int(value):,}"', ","),
    "units": in_column(2, lambda value: f"{value} g", ","),
    "tabs": text("\t"),
    "pipes": text("|"),
    "BOM": text().encode("utf-8-sig"),
    "UTF-16": text("\t").encode("utf-16"),
    "UTF-32": text().encode("utf-32"),
    "UTF-16 without a mark": text().encode("utf-16-be"),
    "Windows-1252": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "old Mac line ends": text().replace("\n", "\r"),
    "separate accents": text().replace("é", "e\u0301"),
    "gzip": gzip.compress(text().encode()),
    "bzip2": bz2.compress(text().encode()),
    "xz": lzma.compress(text().encode()),
    "a Markdown fence": f"```csv\n{text()}```\n",
    "a comma in a name": GERMAN.replace("length", "length, in cm"),
    "JSON Lines": frame().to_json(orient="records", lines=True),
    "a JSON list": frame().to_json(orient="records", indent=2),
    "JSON without the missing keys": "\n".join(row.dropna().to_json() for _, row in frame().iterrows()),
    "blank rows": "\n" + text().replace("\n", "\n \n", 3) + ",,,,\n\n",
    "title": "Drinks, by town\n\n" + text(),
    "padded title": "drink;;;;\nExported;today;;;\n" + GERMAN,
    "sep line": "sep=;\n" + GERMAN,
    "stray spaces": text(" , ", cell=lambda value: f"\u00a0{value}"),
    "quotes": text(", ", cell=lambda value: f'"{value}"'),
    "trailing separator": text().replace("\n", ",\n"),
    "header case": text(header=[name.upper() for name in HEADER]),
    "column order": text(rows=[row[::-1] for row in ROWS], header=HEADER[::-1]),
    "header again": text(rows=[*ROWS[:9], HEADER, *ROWS[9:]]),
    "totals": text() + "Total,2175,121000,,\n",
    "a slip in a label": edited(4, 4, "Thé."),
    "a slip in a category": edited(4, 3, "le  mans"),
    "spreadsheet error": edited(7, 1, "#DIV/0!"),
    "an index column": frame().to_csv(),
    "xlsx": workbook(),
    "Parquet": frame().astype({"length": "float32", "town": "category"}).to_parquet(),
}


@pytest.mark.parametrize("name", VARIANTS)
def test_a_variant_gives_the_clean_files_result(name, monkeypatch):
    clean = load(text())
    assert load(VARIANTS[name]) == clean
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 100)
    assert load(VARIANTS[name]) == clean


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "nothing in it"),
        (text(rows=[]), "a header but no rows"),
        (edited(5, 1, "about 3"), "line 7, column 'length': 'about 3' is not a number"),
        (edited(5, 1, "inf"), "line 7, column 'length': 'inf' is too large"),
        (edited(5, 3, "Paris, France"), "line 7, has 6 cells and the header has 5"),
        (edited(5, 4, '"thé'), "line 7, opens a quote"),
        (text()[:-18], "line 41, has 2 cells"),
        (text(rows=[["", "cm", "g", "", "-"], *ROWS]), "line 2, .* units"),
        (text(header=["a", "b", "b", "c", "drink"]), "more than one column called 'b'"),
        ("1,2\n3,4\n", "Add a first line of column names"),
        ("x;drink\n1,250;a\n2,500;b\n1,250;a\n2,500;b\n", "can mean 1250 or 1.25.*data.decimal"),
        (text().replace("Nîmes", "Москва").replace("é", "e").encode("cp1251"), "line 2.*data.encoding"),
        (text().encode() + "41,1,1,é,é\n".encode("cp1252"), "not a text file in utf-8: see line 42"),
        ('{"drink": 1}\n[2]\n', "line 2: it is not an object"),
        ("id,x,drink\n" + "a,1,0\nb,2,1\n" * 50 + "Total,150,50\n", "line 102, .* holds totals"),
        ("<table><tr>", "XML or HTML"),
        (workbook()[:-99], "damaged workbook"),
        (VARIANTS["Parquet"][:-99], "damaged Parquet"),
        (VARIANTS["gzip"][:-9], "cut short"),
        (b"\x89PNG\r\n\x1a\n\x01\x02", "not a text file"),
        (in_column(4, lambda value: "tea", ","), "nothing to tell apart"),
        (in_column(4, lambda value: "?", ","), "no labels"),
        (
            text(rows=[[row[0], row[4]] for row in ROWS], header=["id", "drink"]),
            r"no column to learn from.*id \(id-like\)",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and "\n" not in value else "",
)
def test_what_cannot_be_read_is_named(content, message):
    with pytest.raises(sr.DataError, match=message):
        load(content)


def test_options_settle_what_a_file_leaves_open():
    unclear = "x;drink\n" + "1,250;a\n900;b\n" * 5
    assert load(unclear, "data.decimal=.") == load(unclear.replace(",", ""))
    assert load(unclear, "data.decimal=,") == load(unclear.replace("1,250", "1.25"))
    cyrillic = text().replace("thé", "чай").replace("é", "e").replace("î", "i")
    assert load(cyrillic.encode("cp1251"), "data.encoding=cp1251") == load(cyrillic)


@given(
    position=st.integers(0, 900), junk=st.binary(max_size=4) | st.text(',;"\n\r\t.-e19(', max_size=5).map(str.encode)
)
def test_any_corruption_gives_a_result_or_a_message(position, junk):
    content = text().encode()
    try:
        (x, *_), _ = load(content[:position] + junk + content[position + 2 :])
    except sr.DataError as error:
        assert "table" in str(error)  # noqa: PT017
    else:
        assert np.isfinite(x).all()


@pytest.mark.parametrize(
    ("name", "cells", "kind"),
    [
        ("n", [str(i) for i in range(50)], "id-like"),
        ("customerId", [str(i * 977) for i in range(50)], "id-like"),
        ("paid", [str(i * 977) for i in range(50)], "numeric"),
        ("body_mass_index", [f"{20 + i / 7:.2f}" for i in range(50)], "numeric"),
        ("level", [f"{i / 7:.2f}" if i % 6 else "<0.5" for i in range(50)], "numeric"),
        ("code", [f"A-{i}" for i in range(50)], "id-like"),
        ("note", [f"bought {i} apples" for i in range(50)], "free text"),
        ("day", [f"2024-01-{i:02}" for i in range(1, 31)], "dates"),
        ("children", ["0", "1", "2"] * 20 + ["3+"] * 3, "categorical"),
        ("class", ["1st", "2nd", "3rd"] * 9, "categorical"),
        ("price", ["$1,200.50", "$3", "-$4", "n/a"] * 5, "numeric"),
        ("same", ["x"] * 9, "constant"),
        ("blank", ["", "NA"] * 9, "empty"),
    ],
)
def test_kinds_of_column(name, cells, kind):
    assert kind_of(Table("t", {name: cells}, list(range(len(cells))), ","), name) == kind


def test_encoding_uses_only_what_was_fitted():
    fitted = fit_features(
        Table("t", {"n": ["1", "3", "", "(1)", "5"], "c": ["a", "b", "a", "a", "b"]}, [1] * 5), ["n", "c"], {}
    )
    new = Table("new", {"N": ["7", "NA"], "c": ["B", "unseen"], "other": ["", ""]}, [1, 2])
    inputs = one_hot(torch.from_numpy(encode(new, fitted)), fitted).numpy()
    assert inputs == pytest.approx(np.array([[5 / math.sqrt(5), 0, 0, 1], [0, 1, 0, 0]]))


@given(
    sizes=st.lists(st.integers(1, 40), min_size=2, max_size=6), fraction=st.floats(0.05, 0.5), seed=st.integers(0, 9)
)
def test_the_split_is_a_partition_that_keeps_each_classes_share(sizes, fraction, seed):
    labels = np.repeat(np.arange(len(sizes)), sizes)
    train, valid = stratified_split(labels, fraction, seed)
    assert sorted(train + valid) == list(range(len(labels)))
    assert set(labels[train]) == set(labels)
    assert np.abs(np.bincount(labels[valid], minlength=len(sizes)) - np.array(sizes) * fraction).max() <= 1


def test_a_label_that_is_also_the_targets_name_is_not_taken_for_the_header():
    named_alike = frame().replace("thé", "drink")
    assert load(named_alike.to_csv()) == load(named_alike.to_csv(index=False))


def test_the_decimal_mark_of_training_settles_what_new_data_leaves_open():
    fitted = fit_features(Table("t", {"n": ["0,5", "5,5"]}, [1, 2], ","), ["n"], {})
    assert encode(Table("new", {"n": ["3,125"]}, [1], ","), fitted)[0, 0] == pytest.approx(0.05)


CELLS = st.text('ab1 ,;"\n\\é\x7f😀', max_size=5).map(lambda cell: f"x{cell}x")


@given(
    rows=st.lists(st.tuples(CELLS, CELLS), min_size=1, max_size=20),
    separator=st.sampled_from(",;\t|"),
    block=st.integers(1, 200),
)
def test_cells_and_their_lines_are_those_written_wherever_a_block_ends(rows, separator, block):
    buffer, lines = io.StringIO(), []
    writer = csv.writer(buffer, delimiter=separator, lineterminator="\n")
    for row in [("one", "two"), *rows]:
        lines.append(buffer.getvalue().count("\n") + 1)
        writer.writerow(row)
    Path("table").write_text(buffer.getvalue())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "BLOCK_BYTES", block)
        table = read_table(Path("table"), ["two"])
    assert (list(zip(*table.columns.values(), strict=True)), table.lines.tolist()) == (rows, lines[1:])
    as_json = "".join(json.dumps([name, cells]) for name, cells in table.columns.items())
    assert table.fingerprint() == hashlib.sha256(as_json.encode()).hexdigest()[:16]


@given(st.lists(st.floats(allow_nan=False).map(repr) | st.text("-+.,e019 (", min_size=2, max_size=5), max_size=3))
def test_a_column_of_numbers_reads_as_its_cells_do_one_by_one(cells):
    cells = [cell for cell in cells if cell != "--"]
    for decimal in ".,":
        found = read_numbers(Table("t", {"n": [*cells, ""]}, [1] * (len(cells) + 1), ";", decimal), "n", "")
        values = [None if is_word else value for value, is_word in zip(found.values, found.is_word, strict=True)]
        assert np.array(values)[found.indices].tolist()[:-1] == [parse(cell, decimal) for cell in cells]


def test_the_separator_is_not_taken_from_the_texts_in_a_column():
    Path("table").write_text("text\tlabel\n" + 'He said, "no", and left\tsad\n' * 9)
    assert read_table(Path("table"), ["label"]).columns["text"] == ['He said, "no", and left'] * 9


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_the_first_accent_may_come_late_and_only_a_guess_is_noted(encoding, monkeypatch):
    monkeypatch.setattr(decoding, "BLOCK_BYTES", 100)
    Path("late").write_bytes(("plain\n" * 500 + "£3 a naïve café").encode(encoding))
    with changes.recording() as noted:
        assert list(decoding.lines(Path("late")))[499:] == ["plain", "£3 a naïve café"]
    assert [each["first"] for each in noted] == ["late, line 501"] * (encoding == "cp1252")


@given(
    before=st.integers(0, 600),
    words=st.text(st.characters(exclude_categories=["Cs"], exclude_characters="\r\ufeff"), min_size=1),
    times=st.integers(1, 200),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
)
def test_unicode_is_never_taken_for_another_encoding(before, words, times, encoding):
    content = "plain text" + "a" * before + words * times
    assert decoding.decode(content.encode(encoding), Path("text")) == content


def test_the_content_overrules_a_files_name_and_a_byte_order_mark_the_stated_encoding():
    Path("unpacked.gz").write_bytes("thé".encode("utf-8-sig"))
    assert list(decoding.lines(Path("unpacked.gz"), "cp1251")) == ["thé"]


@pytest.mark.parametrize("word", ["sum", "Total"])
def test_a_last_row_that_starts_like_a_total_is_data(word):
    Path("table").write_text(f"operation,cost,kind\nmean,1,a\nmax,2,b\n{word},3,a\n")
    assert read_table(Path("table"), ["kind"]).columns["operation"] == ["mean", "max", word]


def test_rows_that_only_resemble_a_title_a_header_or_a_fence_are_data():
    Path("table").write_text("5,,,,1\n7,8,9,9,0\n0,1,2,3,4\n")
    assert read_table(Path("table"), ["-1"], needs_header=False).columns["0"] == ["5", "7", "0"]
    Path("table").write_text("text\n```python\ntext\n")
    assert read_table(Path("table"), ["text"]).columns == {"text": ["```python", "text"]}


def noted_for(content, *settings):
    with changes.recording() as noted:
        load(content, *settings)
    return {each["what"]: (each["count"], each["first"].removeprefix(str(Path("table").absolute()))) for each in noted}


def test_all_that_is_skipped_filled_in_or_merged_is_counted_once_with_its_first_place():
    rows = [list(each) for each in ROWS]
    rows[2][4], rows[3][3], rows[4][4], rows[5][2], rows[6][3], rows[8][4] = "", "nîmes", "Thé.", "9e9", "Nîmes ", "eau"
    content = "Survey\n" + text(rows=[*rows[:20], [""] * 5, HEADER, *rows[20:]])
    assert noted_for(content.encode("cp1252"), "data.valid_fraction=0", "model.class_weights=balanced") == {
        "files read as Windows-1252, which is a guess (see data.encoding)": (1, ", line 3"),
        "rows skipped, since they stand above the table": (1, ", line 1"),
        "rows skipped, since all their cells are empty": (1, ", line 23"),
        "rows skipped, since they repeat the header": (1, ", line 24"),
        "cells trimmed of the white space around them": (1, ", line 9"),
        "rows skipped, since they have no label": (1, ", line 5, column 'drink': ''"),
        "classes with only one row, which may be a typo, a unit or a total": (1, ", line 11, column 'drink': 'eau'"),
        "columns left out, namely row id (id-like)": (1, ""),
        "missing numbers filled in with their column's mean": (6, ", line 3, column 'length': ''"),
        "numbers clipped to 5 standard deviations": (1, ", line 8, column 'mass': '9e9'"),
        "labels or categories merged with a more usual spelling": (2, ", line 7, column 'drink': 'Thé.'"),
    }
    assert noted_for(edited(4, 4, "Thé."))["labels or categories merged with a more usual spelling"][0] == 1
    assert noted_for(workbook())["sheets that are not read"] == (1, ", Sheet")
    assert noted_for("x,drink\n" + "1.5,a\n2,b\n" * 9) == {}


def test_categories_beyond_the_most_common_are_counted():
    content = "town,drink\n" + "".join(f"t{row // 2:03},{'ab'[row % 2]}\n" for row in range(410))
    assert noted_for(content, "data.valid_fraction=0") == {
        "categories encoded as none, since only 200 a column are kept": (10, ", line 402, column 'town': 't200'")
    }
