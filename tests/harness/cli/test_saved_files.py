"""Files as people save them give the clean file's result or, where they are ambiguous, a message with the cause."""

import codecs
import json
import os
import re

import pytest

SCENARIO = """{
  "about": "Naïve ✓ 𝛼, // no comment ,}",
  "seed": 18446744073709551615,
  "rerun": false,
  "workload": {"model": "mlp", "samples": 24, "width": 8, "batch_norm": true},
  "trainer": {"preset": "pytorch", "precision": "fp16", "accumulation": 2, "clip_norm": null,
              "scaler": {"initial": 1000}, "optimizer": {"lr": 0.01}},
  "faults": [{"kind": "nan_activation", "batch": 3, "rank": "all", "module": "layers.0"},
             {"kind": "memory_limit", "batch": [0, 1], "bytes": "512MiB"}],
  "expect": {"outcome": "completed", "violated": ["state-finite"]}
}
"""
BEFORE, AFTER = SCENARIO.split('  "seed"')


def in_body(change):
    return BEFORE + change('  "seed"' + AFTER)


def encodings(text):
    return {
        "utf-8-mark": text.encode("utf-8-sig"),
        "utf-16-le": codecs.BOM_UTF16_LE + text.encode("utf-16-le"),
        "utf-16-be": codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
        "utf-16-unmarked": text.encode("utf-16-le"),
        "utf-32": text.encode("utf-32"),
        "crlf": text.replace("\n", "\r\n"),
        "cr": text.replace("\n", "\r"),
        "blank-rows": text.replace("\n", "\n  \n\n"),
        "no-last-newline": text.rstrip(),
    }


SCENARIOS = {
    **encodings(SCENARIO),
    "comments": "// first\n" + in_body(lambda text: text.replace("\n", " /* a \" */ # it's\n")),
    "comment-keys": in_body(lambda text: '"$schema": "scenario.schema.json", "_comment": "x",' + text),
    "fence": f"```json\n{SCENARIO}```\n",
    "trailing-commas": in_body(lambda text: re.sub(r"([}\]])", r", /* last */ \1", text)),
    "upper-case": in_body(str.upper),
    "title-case": in_body(str.title),
    "quoted-numbers": in_body(lambda text: re.sub(r"(?<=[ \[])([\d.]+|true|false|null)", r'"\1"', text)),
    "whole-numbers": SCENARIO.replace(": 24", ": 24.0").replace("1000", "1e3").replace(": 8", ': " 0.8e1 "'),
    "python-words": SCENARIO.replace("null", "None").replace("true", "True"),
    "no-break-spaces": in_body(lambda text: text.replace(" ", "\u00a0")),
}

HEADER = ["length", "width", "weight", "kind"]
ROWS = [[f"{5 + i / 4}", f"{2.5 - i}", f"{1000 + 70 * i}", ["oak", "élm", "ash"][i % 3]] for i in range(12)]


def table(rows, separator=","):
    return "".join(separator.join(row) + "\n" for row in rows)


def with_cells(change):
    return [[change(cell) for cell in row] for row in [HEADER, *ROWS]]


CSV = table([HEADER, *ROWS])
TABLES = {
    **encodings(CSV),
    "windows-1252": CSV.encode("cp1252"),
    "no-header": table(ROWS),
    "semicolons": CSV.replace(",", ";"),
    "decimal-commas": CSV.replace(",", ";").replace(".", ","),
    "quoted-decimal-commas": table(with_cells(lambda cell: '"' + cell.replace(".", ",") + '"')),
    "excel-unicode-text": CSV.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
    "sep-line": "sep=;\n" + CSV.replace(",", ";"),
    "aligned": table(with_cells(lambda cell: cell.rjust(9)), " "),
    "spaces": CSV.replace(",", " , "),
    "title": "Trees of 2024\n\n" + CSV,
    "title-without-header": "Trees\n" + table(ROWS),
    "padded-title": "Trees;;;\nRows;12;;\n;;;\n" + CSV.replace(",", ";") + ";;;\n",
    "units": table([HEADER, ["m", "m", "kg", ""], *ROWS]),
    "header-that-is-a-label": CSV.replace("kind", "oak"),
    "numbered-header": table([["0", "1", "2", "3"], *ROWS]),
    "years-as-header": table([["2019", "2020", "2021", "label"], *ROWS]),
    "break-in-header": CSV.replace("length", '"length,\nin ""m"""'),
    "comments": "# made by numpy\n" + table(ROWS[:5]) + "# 1,2,3,oak\n" + table(ROWS[5:]),
    "trailing-separator": CSV.replace("\n", ",\n"),
    "pandas-index": table([["", *HEADER], *([str(i), *row] for i, row in enumerate(ROWS))]),
    "pandas-defaults": table([["", "0", "1", "2", "3"], *([str(i), *row] for i, row in enumerate(ROWS))]),
    "exponents": table([[f"{float(cell):+.4E}" for cell in row[:3]] + row[3:] for row in ROWS]),
    "minus-sign": CSV.replace("-", "\u2212"),
    "numbered-classes": CSV.replace("oak", "1", 1).replace("oak", "1.0").replace("élm", "0").replace("ash", "7"),
}


def save(misstep, name, content):
    path = misstep.folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return name


def assert_all_alike(result, names):
    assert result.code == 0, result.err + result.out
    verdicts = {
        name: [entry[key] for key in ("fingerprint", "windows", "properties")]
        for name, entry in result.scenarios.items()
    }
    assert verdicts == dict.fromkeys(["clean", *names], verdicts["clean"])


def refusal(result):
    assert (result.code, result.out, result.report) == (2, "", None)
    return result.err


def test_scenarios(misstep):
    for name, content in {"clean": SCENARIO, **SCENARIOS}.items():
        save(misstep, f"suite/{name}.{'JSON' if name == 'upper-case' else 'json'}", content)
    result = misstep("run", "suite", "--jobs", "1")
    assert_all_alike(result, SCENARIOS)
    assert {entry["about"] for entry in result.scenarios.values()} == {json.loads(SCENARIO)["about"]}


@pytest.mark.parametrize(
    ("model", "clean", "variants"),
    [("mlp", CSV, TABLES), ("lm", "Première ligne\nand a second\n", encodings("Première ligne\nand a second\n"))],
    ids=["tables", "text"],
)
def test_data_files(misstep, model, clean, variants):
    for name, content in {"clean": clean, **variants}.items():
        save(misstep, f"Mes données (2)/{name} é.txt", content)
        workload = {"model": model, "width": 8, "depth": 1, "data": f"{name} é.txt"}
        misstep.write(f"Mes données (2)/{name}.json", {"rerun": False, "workload": workload})
    assert_all_alike(misstep("run", "Mes données (2)", "--jobs", "1"), variants)


def test_short_files_are_not_guessed_at(misstep):
    text = "1;2;Größe\n3;4;Öl\n"
    names = ("cp1252", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be")
    for name, encoding in {"clean": "utf-8", **{name: name for name in names}}.items():
        save(misstep, f"suite/{name}.csv", text.encode(encoding))
        workload = {"width": 8, "batch_size": 2, "holdout": 0, "data": f"{name}.csv"}
        misstep.write(f"suite/{name}.json", {"rerun": False, "workload": workload})
    assert_all_alike(misstep("run", "suite", "--jobs", "1"), names)


@pytest.mark.parametrize("start", [b"\xc6\x00\xdc\x00", b"\x05\x00\x00\x00"], ids=["16-bit", "32-bit"])
def test_bytes_that_only_start_like_wide_text_are_left_as_they_are(misstep, start):
    data = save(misstep, "tokens.bin", start + b"\x00\xdc" * 200)
    result = misstep.run({"rerun": False, "workload": {"model": "lm", "width": 8, "depth": 1, "data": data}})
    assert result.code == 0, result.err + result.out


def test_keys_in_another_case_override_a_base_and_are_overridden(misstep):
    misstep.write("bases/base.json", {"Workload": {"Samples": 8, "Epochs": 5}, "TAGS": ["Quick"], "rerun": False})
    scenario = {"Extends": "bases\\base.json", "workload": {"SAMPLES": 12}, "Matrix": {"Workload.Batch_Size": [2, "4"]}}
    result = misstep.run(scenario, "--set", "WORKLOAD.Epochs=2", "--tag", "quick", "--jobs", "1")
    assert {name: entry["batches_run"] for name, entry in result.scenarios.items()} == {
        "scenario[workload.batch_size=2]": 12,
        "scenario[workload.batch_size=4]": 6,
    }


BAD_SCENARIOS = [
    ('{"seed": 1, "Seed": 2}', '1:13: the key "Seed" is repeated'),
    ('{"faults": [{"kind": "nan_loss",\r"kind": "nan_loss"}]}', '2:1: the key "kind" is repeated'),
    ('{"seed": "1,024"}', "a comma may mark decimals or thousands"),
    ('{"timeout": "inf"}', "timeout must be a number above 0"),
    ('{"seed": "18446744073709551616"}', "seed must be a whole number"),
    ('{"trainer": {"ranks": "2.5"}}', 'not "2.5"'),
    ('{"rerun": "maybe"}', "rerun must be true or false"),
    ('{"tags": [,]}', "1:11: invalid JSON"),
    ('{"seed": 1,,}', "1:12: invalid JSON"),
    ("{“seed”: 1}", "typographic quotes"),
    ("{'seed': 1}", "double quotes, not single ones"),
    ("{seed: 1}", "a key or a name goes in double quotes"),
    ('{"timeout": .5}', "write a number like"),
    ('{"seed": 1\n "rerun": true}', "a comma may be missing"),
    ('{"seed": 1', "a closing bracket is missing"),
    ("{} /* open", "missing closing '*/'"),
    ('{"extends": "C:\\Users\\a.json"}', "write a backslash as"),
    ('{"extends": "bad.json\\u0000"}', "a path cannot hold a NUL"),
    ('{"about": "café"}'.encode("cp1252"), "save it as UTF-8"),
    ("{\n}".encode("utf-16")[:-1], "2: this UTF-16 text ends in the middle of a character"),
    (codecs.BOM_UTF16_LE + b"\x00\xdc", "this UTF-16 text has a damaged character"),
    ("{\\rtf1\\ansi", "it is rich text"),
    (" " * (4 << 20) + "{}", "larger than the limit of 4.0 MiB"),
    (json.dumps({f"k{i}": 0 for i in range(1001)}), "more than the limit of 1000 keys"),
    (json.dumps({"matrix": {"seed": [*range(101)], "timeout": [*range(1, 101)]}}), "limit of 10000 combinations"),
    (json.dumps({"about": "x" * 200_000, "matrix": {"seed": [*range(10_000)]}}), "more than the limit of 1.0 GiB"),
    (json.dumps({"faults": [{"kind": "nan_loss"}] * 10_001}), "the limit is 10000"),
    ('{"trainer": {"ranks": 65}}', "at most 64"),
    ('{"workload": {"model": "lm", "width": 8192, "depth": 8}}', "parameters, and the limit is 4e+09"),
]


@pytest.mark.parametrize(("content", "cause"), BAD_SCENARIOS, ids=[cause for _, cause in BAD_SCENARIOS])
def test_a_scenario_that_cannot_be_read_safely(misstep, content, cause):
    error = refusal(misstep("run", save(misstep, "bad.json", content)))
    assert error.startswith("error: bad.json:")
    assert cause in error


BAD_TABLES = [
    ("1,234;2;a\n5,678;3;b\n", '1:1: the comma in "1,234" may mark decimals or thousands'),
    ("1,5;2;a\n1.234;3;b\n", '2:1: "1.234" and "1,5" on line 1 mix points and commas'),
    ('1,"1,234.5",a\n2,3,b\n', '1:3: "1,234.5" is not a finite number\n  write it like -1234.5, with no unit'),
    ("x,2,a\n3,4,b\n", '1:1: "x" is not a finite number'),
    ("x,y,kind\nn/a,n/a,a\n3,4,a\n", '2:1: "n/a" is not a finite number'),
    ("1,2,a\n#DIV/0!,4,b\n", '2:1: "#DIV/0!" is not a finite number'),
    ("1,,a\n3,4,b\n", "1:3: this cell is empty"),
    ("1,1e39,a\n", "too large for a float32"),
    ("kind,x\noak,1\nelm,2\n", '2:1: "oak" is not a finite number\n  only the label may'),
    ("label,x,y\n0,1,2\n1,3,4\n", '1:1: the column "label" is not the last'),
    ("x,y,kind\n1,2,\n3,4,\n", "2:5: this row has no label"),
    ("x,y,kind\n1,2\n3,4\n", "2: this row has 2 columns and the header above it has 3"),
    ("1,2,oak\n3,4,Oak\n", '2:5: the label "Oak" differs from "oak" on line 1 only in letter case'),
    ("1,2,Élm\n3,4,e\u0301lm\n", "only in letter case, a full stop or encoding"),
    ("1,2,oak\n3,4,\uff4f\uff41\uff4b.\n", 'differs from "oak" on line 1'),
    ("?,?,a\n3,4,a\n", '1:1: "?" is not a finite number'),
    ("400,410,grade\n" + "1,2,0\n3,4,1\n" * 5, '1:9: "grade" is the only label that is not a number'),
    ('1,2,a\n3,4,"b\n5,6,c\n', "2:5: this quote is never closed"),
    ("1,2,a\n3,4,b\n5;6;c\n", "3: this row has 1 column and the first has 3"),
    ("1\n2\n", "1: this row has one column"),
    ("", "it has no rows of data"),
    (b"PK\x03\x04\x14\x00", "it is a workbook or a zip archive, and not plain text\n  save it as CSV"),
    ("0," * 1_000_001, "more than the limit of 1000000 columns"),
]


@pytest.mark.parametrize(("content", "cause"), BAD_TABLES, ids=[cause[:50] for _, cause in BAD_TABLES])
def test_a_table_that_cannot_be_read_safely(misstep, content, cause):
    error = refusal(misstep.run({"workload": {"data": save(misstep, "rows.csv", content)}}))
    assert error.startswith("error: rows.csv:")
    assert cause in error


def test_data_that_is_too_large_or_no_file_is_refused_unread(misstep):
    with (misstep.folder / "huge.csv").open("wb") as sparse:
        sparse.truncate((1 << 30) + 1)
    os.mkfifo(misstep.folder / "pipe.csv")
    assert "larger than the limit of 1.0 GiB" in refusal(misstep.run({"workload": {"data": "huge.csv"}}))
    assert "it is a pipe or a device" in refusal(misstep.run({"workload": {"data": "pipe.csv"}}))


def test_a_tables_columns_count_towards_the_size_of_the_model(misstep):
    workload = {"data": save(misstep, "wide.csv", "1," * 100_000 + "a\n"), "width": 50_000, "depth": 1}
    assert "parameters, and the limit is 4e+09" in refusal(misstep.run({"workload": workload}))
