"""A table that can be read in two ways is refused with the key that settles it, and is then read as the clean one."""

import pytest

HEADER = ["length", "width", "weight", "kind"]
ROWS = [[f"{5 + i / 4}", f"{2.5 - i}", f"{950 + 70 * i}", f"{i % 3}"] for i in range(12)]


def table(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


def in_german(cell):
    return f"{int(cell):,}".replace(",", ".") if cell.isdigit() else cell.replace(".", ",")


TOTALS = [f"{sum(float(row[column]) for row in ROWS):g}" for column in range(3)]
WHOLE = [[str(5 + i), *row[2:]] for i, row in enumerate(ROWS)]
# The file, the keys that settle it, and the rows that it then has.
AMBIGUOUS = {
    "label-first": (table(row[3:] + row[:3] for row in [HEADER, *ROWS]), {"label": "Kind"}, ROWS),
    "label-first-unnamed": (table(row[3:] + row[:3] for row in ROWS), {"label": 1}, ROWS),
    "numbers-as-header": (table([["2019", "2020", "2021", "2022"], *ROWS]), {"header": 1}, ROWS),
    "counting-header": (table([["0", "1", "2"], *WHOLE]), {"header": 1}, WHOLE),
    "total": (table([HEADER, *ROWS, [*TOTALS, "12"]]), {"footer": 1}, ROWS),
    "thousands": (table([list(map(in_german, row)) for row in WHOLE], ";"), {"decimal": "comma"}, WHOLE),
    "spreadsheet-error": (table([HEADER, *ROWS[:5], ["#NV", "1", "2", "1"], *ROWS[5:]]), {"comments": True}, ROWS),
}


def read(misstep, text, **keys):
    workload = {"width": 8, "depth": 1, "data": misstep.write("data.csv", text), **keys}
    return misstep.run({"rerun": False, "workload": workload})


@pytest.mark.parametrize("name", AMBIGUOUS)
def test_the_key_that_the_message_names_settles_it(misstep, name):
    text, keys, rows = AMBIGUOUS[name]
    refused = read(misstep, text)
    assert refused.code == 2 and "data.csv:" in refused.err and f"workload.{next(iter(keys))}" in refused.err
    assert read(misstep, text, **keys).only["fingerprint"] == read(misstep, table(rows)).only["fingerprint"]


@pytest.mark.parametrize(
    ("keys", "cause"),
    [({"label": "colour"}, '"colour"'), ({"label": 5}, "workload.label"), ({"header": 40}, "workload.header")],
)
def test_a_key_that_names_nothing_is_refused(misstep, keys, cause):
    refused = read(misstep, table([HEADER, *ROWS]), **keys)
    assert refused.code == 2 and cause in refused.err, refused.err


def test_a_row_that_is_declared_data_is_kept(misstep):
    kept = read(misstep, table([HEADER, *ROWS, [*TOTALS, "3"]]), footer=0, batch_size=1)
    assert kept.only["batches_run"] == len(ROWS) + 1
