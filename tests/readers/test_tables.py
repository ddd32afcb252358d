"""Tables as people save them read like the clean file, or fail with the cause."""

import gzip
import io
import math
from pathlib import Path

import numpy as np
import openpyxl
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import samerun as sr
from samerun.config.loading import load_config
from samerun.readers.splits import stratified_split
from samerun.readers.tables.features import encode, fit_features
from samerun.readers.tables.kinds import kind_of
from samerun.readers.tables.table import Table
from samerun.recipes.classify.recipe import build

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
    "UTF-16 without a mark": text().encode("utf-16-be"),
    "Windows-1252": GERMAN.replace("\n", "\r\n").encode("cp1252"),
    "old Mac line ends": text().replace("\n", "\r"),
    "separate accents": text().replace("é", "e\u0301"),
    "gzip": gzip.compress(text().encode()),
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
def test_a_variant_gives_the_clean_files_result(name):
    assert load(VARIANTS[name]) == load(text())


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
        (text().encode() + "41,1,1,é,é\n".encode("cp1252"), "neither all UTF-8"),
        ('[{"drink": 1}]', "JSON"),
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
    assert encode(new, fitted) == pytest.approx(np.array([[5 / math.sqrt(5), 0, 0, 1], [0, 1, 0, 0]]))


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
