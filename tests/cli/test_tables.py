"""A table fits its width, and keeps every word and number whole."""

from hypothesis import given
from hypothesis import strategies as st

from factorbench.cli import tables

WORDS = st.text("ab0.", min_size=1, max_size=25)
CELLS = st.lists(WORDS, min_size=1, max_size=6).map(" ".join)


@given(st.integers(1, 12).flatmap(lambda count: st.lists(st.tuples(*[CELLS] * count), min_size=1, max_size=3)))
def test_a_table_fits_80_columns_and_loses_no_word(rows):
    header = [f"Column {number}" for number in range(len(rows[0]))]
    lines = list(tables.lines(header, rows, 80))
    assert max(map(len, lines)) <= 80
    assert {word for row in rows for cell in row for word in cell.split()} <= set(" ".join(lines).split())


def test_an_interval_stays_on_its_line_while_a_long_label_wraps():
    rows = [["python train.py --with --very --many --options --indeed", "0.702 to 0.758", "inconclusive"]]
    assert list(tables.lines(["Arm", "95% interval", "Verdict"], rows, 60))[2:] == [
        "python train.py --with --very   0.702 to 0.758  inconclusive",
        "--many --options --indeed",
    ]
