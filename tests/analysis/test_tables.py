import csv
import gzip
import io

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from factorbench.errors import BadInput
from factorbench.readers import table
from tests.support import command

CLEAN = "day,link,seconds\n1,p2p,1010.5\n1,host,1300.25\n2,p2p,990\n2,host,1250.5\n"
EXPECTED = [["1", "p2p", 1010.5], ["1", "host", 1300.25], ["2", "p2p", 990], ["2", "host", 1250.5]]
GERMAN = CLEAN.replace(",", ";").replace(".", ",")


def read(tmp_path, content, **options):
    path = tmp_path / "times.csv"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return table.read(path, ["day", "link"], ["seconds"], **options)


def workbook(*sheets):
    book = openpyxl.Workbook()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    book.save(stream := io.BytesIO())
    return stream.getvalue()


SAVED = {
    "semicolons and decimal commas": GERMAN,
    "thousands points": GERMAN.replace("1010", "1.010").replace("1300", "1.300"),
    "thousands commas": CLEAN.replace("1010.5", '"1,010.5"'),
    "thousands spaces": GERMAN.replace("1010", "1\u202f010"),
    "tabs in UTF-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "UTF-16 without a BOM": CLEAN.encode("utf-16-le"),
    "a title in Windows-1252": f"Größe in €\n{CLEAN}".encode("cp1252"),
    "BOM and CRLF": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "old Mac line ends": CLEAN.replace("\n", "\r"),
    "a title": "Times, by day; in seconds\n\n" + CLEAN,
    "blank rows": CLEAN.replace("\n2,p2p", "\n\n,,\n2,p2p") + "\n\n",
    "letter case": CLEAN.replace("day,link,seconds", "Day, LINK ,Seconds").replace("2,host", "2.0,Host "),
    "a repeated header": CLEAN.replace("2,p2p", "day,link,seconds\n2,p2p"),
    "a total and a note": CLEAN + "Total,,4551.25\nMeasured in May\n",
    "a unit": CLEAN.replace("5\n", "5 s\n").replace("990", "990 s"),
    "Markdown": "".join(
        f"| {line.replace(',', ' | ')} |\n" for line in CLEAN.replace("ds\n", "ds\n--,--,--\n").split()
    ),
    "spaces": CLEAN.replace(",", "   "),
    "gzip": gzip.compress(CLEAN.encode()),
    "xlsx": workbook([["Times"], [], ["day", "link", "seconds"], *([int(d), link, s] for d, link, s in EXPECTED)]),
}


@pytest.mark.parametrize("name", SAVED)
def test_a_table_as_people_save_it_gives_the_clean_tables_values(tmp_path, name):
    assert read(tmp_path, SAVED[name]).frame.values.tolist() == EXPECTED


WRONG = {
    "the file is empty": "",
    "no row below this header": "day,link,seconds\n",
    ":1: unknown column 'seconds'; did you mean 'secnds'?": CLEAN.replace("seconds", "secnds"),
    "2 columns are named 'seconds'": CLEAN.replace("seconds", "seconds,seconds"),
    ":2: 4 cells under a header of 3": CLEAN.replace("1010.5", "1010,5"),
    ":5: only 2 cells": CLEAN[:-8],
    ":4: seconds is 'OOM', which is not a number": CLEAN.replace("990", "OOM"),
    ":4: seconds is '990 ms', but '1010.5'": CLEAN.replace("990", "990 ms"),
    ":4: seconds is '99,5', which is no number": CLEAN.replace("990", '"99,5"'),
    ":3: day is empty": CLEAN.replace("1,host", ",host"),
    "'.' may mark decimals or thousands": "day;link;seconds\n1;p2p;987\n1;host;1.234\n",
    "',' may mark decimals or thousands": 'day,link,seconds\n1,p2p,987\n1,host,"1,234"\n',
    "not a text table": b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR",
    "not an xlsx workbook": workbook([["day"]])[:200],
    "choose with --sheet": workbook(*[[["day", "link", "seconds"], [1, "p2p", 2]]] * 2),
    "'=1+1', which is not a number": workbook([["day", "link", "seconds"], [1, "p2p", "=1+1"]]),
}


@pytest.mark.parametrize("cause", WRONG)
def test_a_wrong_or_doubtful_table_gets_its_cause(tmp_path, cause):
    with pytest.raises(BadInput) as raised:
        read(tmp_path, WRONG[cause])
    assert "times.csv" in str(raised.value)
    assert cause in str(raised.value)


@pytest.mark.parametrize(("mark", "value"), [(".", 1.234), (",", 1234)])
def test_the_decimal_option_settles_a_doubt(tmp_path, mark, value):
    result = read(tmp_path, WRONG["'.' may mark decimals or thousands"], decimal=mark)
    assert result.frame.seconds.tolist() == [987, value]


def test_a_missing_value_is_left_out_with_a_warning(tmp_path):
    result = read(tmp_path, CLEAN.replace("990", "N/A"))
    assert (result.frame.seconds.count(), result.warnings) == (3, [f"{tmp_path}/times.csv:4: no value, and left out"])


@pytest.mark.parametrize("missing", ["", "NaN", "n/a"])
def test_a_missing_first_value_does_not_change_the_baseline(tmp_path, missing):
    (tmp_path / "t.csv").write_text(CLEAN.replace("1010.5", missing))
    result = command("effects", tmp_path / "t.csv", "--response", "seconds", "--factors", "link", "--json").json
    assert [effect["baseline"] for effect in result["effects"]] == ["p2p"]


@pytest.mark.parametrize("spelling", ["host.", "**host**", "<b>host</b>"])
def test_levels_that_look_alike_are_warned_of(tmp_path, spelling):
    assert "taken for different levels" in read(tmp_path, CLEAN.replace("2,host", f"2,{spelling}")).warnings[0]


@given(st.lists(st.floats(1e-9, 1e9), min_size=1, max_size=5), st.sampled_from(",;\t"), st.sampled_from(".,"))
def test_numbers_come_back_exactly_or_are_called_doubtful(tmp_path_factory, values, delimiter, mark):
    text = io.StringIO()
    rows = [("day", "link", "seconds"), *((1, "a", repr(value).replace(".", mark)) for value in values)]
    csv.writer(text, delimiter=delimiter).writerows(rows)
    try:
        result = read(tmp_path_factory.getbasetemp(), text.getvalue()).frame.seconds.tolist()
    except BadInput as error:
        result = values if "decimals or thousands" in str(error) else error
    assert result == values


def test_effects_of_a_table_have_the_fixed_keys(tmp_path):
    (tmp_path / "t.csv").write_text("model," + CLEAN.replace("\n", "\nbert,").removesuffix("bert,"))
    options = ("--response", "seconds", "--factors", "link", "--block", "day", "--by", "model")
    (effect,) = command("effects", tmp_path / "t.csv", *options, "--json").json["effects"]
    expected = {"workload": "bert", "factor": "link", "level": "host", "baseline": "p2p", "measure": "seconds", "n": 2}
    assert effect.items() >= (expected | {"evidence": "unknown"}).items()
    assert effect["ratio"] == pytest.approx((1300.25 / 1010.5 * 1250.5 / 990) ** 0.5)
    assert effect.keys() >= {"low", "high", "p_adjusted", "verdict"}
    assert "bert: link=host takes 1.275× as long as p2p" in command("effects", tmp_path / "t.csv", *options).out


def read_levels(tmp_path, blocks, block="block"):
    lines = [f"{number},{level},1\n" for number, levels in enumerate(blocks) for level in levels.split()]
    (tmp_path / "t.csv").write_text("block,level,seconds\n" + "".join(lines))
    result = table.read(tmp_path / "t.csv", ["level", *filter(None, [block])], ["seconds"], block=block)
    return result.frame.level.unique().tolist(), " ".join(result.warnings)


@pytest.mark.parametrize(
    ("blocks", "block", "levels"),
    [
        (["10Gb 1Gb 1GB"] * 3, "block", ["10Gb", "1Gb", "1GB"]),
        (["10Gb 1Gb", "10Gb 1Gb", "10Gb 1GB"], "block", ["10Gb", "1Gb", "1GB"]),
        (["a A b B"] * 3, "block", ["a", "A", "b", "B"]),
        (["base m M"] * 3, None, ["base", "m", "M"]),
        (["m M"] * 3, None, ["m", "M"]),
    ],
)
def test_levels_that_differ_in_case_stay_apart_where_the_table_shows_both_are_meant(tmp_path, blocks, block, levels):
    levels_read, warnings = read_levels(tmp_path, blocks, block)
    assert levels_read == levels
    assert f"{levels[-2]!r} and {levels[-1]!r}, which are taken for different levels" in warnings


@pytest.mark.parametrize("block", ["block", None])
def test_a_level_typed_in_two_cases_is_one_level_with_a_warning(tmp_path, block):
    levels_read, warnings = read_levels(tmp_path, ["p2p host", "P2P Host", "p2p host", "P2P Host"], block)
    assert levels_read == ["p2p", "host"]
    assert "'host' and 'Host', which are taken for one level" in warnings
