"""Bad input exits 2 before anything runs, and names the file, the place and the cause."""

import pytest

BAD_SCENARIOS = [
    ('{"seed": 1,\n "name" "x"}', "2:11: invalid JSON: unexpected string literal; expected ':'"),
    ("", "1:1: invalid JSON: it is empty"),
    ('{"seed": 1} x', "1:13: invalid JSON"),
    ('{"seed": 1e999}', "invalid JSON: number overflow"),
    ("[]", "1:1: a scenario must be an object, not an empty list"),
    ("[" * 100_000, "1:65: the nesting is deeper than the limit of 64"),
    ('{"seed": 1, "seed": 2}', '1:13: the key "seed" is repeated'),
    ('{"format": 2, "later": 1}', "1:12: format 2 needs a later misstep"),
    ('{"extend": "x"}', '1:2: unknown key "extend"\n  did you mean "extends"?'),
    ('{/* é */ "trainer": {\n  "acumulation": 4}}', '2:3: unknown key "acumulation" in trainer\n  did you mean "accu'),
    ('{"trainer": {"preset": "lighting"}}', '1:24: unknown preset "lighting"\n  did you mean "lightning"?'),
    ('{"trainer": {"tail": "keep"}}', '1:22: unknown trainer.tail "keep"\n  expected one of: step, drop, leak, span'),
    ('{"trainer": {"ranks": true}}', "1:23: trainer.ranks must be a whole number of at least 1 and at most 64, not"),
    ('{"trainer": {"accumulation": 0}}', "1:30: trainer.accumulation must be a whole number of at least 1"),
    ('{"trainer": {"accumulation": 2.5}}', "not 2.5"),
    ('{"trainer": {"clip_norm": -1}}', "1:27: trainer.clip_norm must be a number above 0"),
    ('{"trainer": {"scaler": {"initial": 0.5}}}', "1:36: the scale starts at 0.5, below its minimum of 1"),
    ('{"trainer": {"ranks": 4}, "workload": {"samples": 3}}', "1:51: 3 samples cannot be dealt out to 4 ranks"),
    ('{"workload": {"width": 65536, "depth": 9}}', "1:24: the model would have about 3.9e+10 parameters"),
    ('{"defect": "mean-of-mean"}', '1:12: unknown defect "mean-of-mean"\n  did you mean "mean-of-means"?'),
    ('{"expect": {"violated": ["state_finite"]}}', '1:26: unknown property "state_finite"\n  did you mean "state-f'),
    ('{"faults": [{"kind": "nan_los"}]}', '1:22: unknown fault kind "nan_los"\n  did you mean "nan_loss"?'),
    ('{"faults": [{"batch": 1}]}', '1:13: faults.0 has no "kind"'),
    ('{"faults": [{"kind": "nan_loss", "factor": 2}]}', '1:34: unknown key "factor" in faults.0'),
    ('{"faults": [{"kind": "nan_loss", "batch": 24}]}', "1:43: batch 24 is past the last batch, 23"),
    ('{"faults": [{"kind": "nan_loss", "batch": {"from": 30}}]}', "1:43: batch 30 is past the last batch, 23"),
    ('{"faults": [{"kind": "nan_loss", "batch": {"from": 3, "to": 2}}]}', "ends at 2, before it starts at 3"),
    ('{"faults": [{"kind": "nan_loss", "batch": []}]}', "1:43: faults.0.batch must be a number, a list of numbers"),
    ('{"faults": [{"kind": "nan_loss", "rank": [0, 1]}]}', "1:42: rank 1 is past the last rank, 0"),
    ('{"faults": [{"kind": "memory_limit"}]}', '1:13: a memory_limit needs either "bytes" or "of_peak"'),
    ('{"faults": [{"kind": "memory_limit", "bytes": "1 ton"}]}', "1:47: faults.0.bytes must be a size such as"),
    ('{"faults": [{"kind": "nan_activation", "module": "haed"}]}', 'unknown module "haed"\n  did you mean "head"?'),
    ('{"workload": {"data": "none.csv"}}', '1:23: cannot read "none.csv": No such file'),
    ('{"extends": "goood.json"}', '1:13: cannot read "goood.json": No such file or directory\n  did you mean "good.j'),
    ('{"extends": "./bad.json"}', '1:13: "extends" forms a cycle: bad.json -> ./bad.json'),
    ('{"matrix": {"trainer.precison": ["fp16"]}}', '1:13: unknown key "precison" in trainer\n  did you mean'),
    ('{"matrix": {"trainer.ranks": [1, 0]}}', "1:34: trainer.ranks must be"),
    ('{"matrix": {"seed": 1}}', '1:21: the matrix key "seed" must have a list of values'),
]


def assert_refused(result, message):
    assert (result.code, result.out, result.report) == (2, "", None)
    assert message in result.err


@pytest.mark.parametrize(("text", "message"), BAD_SCENARIOS, ids=[message[:60] for _, message in BAD_SCENARIOS])
def test_a_bad_scenario_stops_the_good_one_before_it_too(misstep, text, message):
    result = misstep("run", misstep.write("good.json", {}), misstep.write("bad.json", text))
    assert_refused(result, message)
    assert result.err.startswith("error: bad.json:")


def test_an_error_in_a_base_names_the_base(misstep):
    misstep.write("bases/a.json", '{"extends": "b.json"}')
    misstep.write("bases/b.json", '\n{"seed": -1}')
    assert_refused(misstep.run({"extends": "bases/a.json"}), "bases/b.json:2:10: seed must be")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("1,2,0\n3,x,1\n", 'rows.csv:2:3: "x" is not a finite number'),
        ("1,2,0\n3,nan,1\n", 'rows.csv:2:3: "nan" is not a finite number'),
        ("1,2,0\n\n3,1\n", "rows.csv:3: this row has 2 columns and the first has 3"),
        ("1,2,0\n3,4,\n", "rows.csv:2:5: this row has no label"),
        ("a,b,label\n", "rows.csv: it has no rows of data"),
    ],
)
def test_a_bad_data_file(misstep, rows, message):
    assert_refused(misstep.run({"workload": {"data": misstep.write("rows.csv", rows)}}), message)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--set", "trainer.precision=fp61"], '--set trainer.precision=fp61: unknown trainer.precision "fp61"'),
        (["--set", "seed"], "--set seed: expected KEY=VALUE"),
        (["--set", "faults=[{"], "invalid JSON"),
        (["--seed", "-1"], "--seed -1: seed must be a whole number"),
        (["--timeout", "0"], "--timeout 0: timeout must be a number above 0"),
        (["--device", "gpu"], '--device gpu: unknown device "gpu"'),
        (["--shard", "3/2"], "--shard 3/2: expected I/N"),
        (["--jobs", "0"], "--jobs"),
        (["--reprot", "x"], 'did you mean "--report"?'),
        (["--report", "missing/report.json"], "--report missing/report.json: cannot write there: No such file"),
        (["--junit", "."], "--junit .: cannot write there: Is a directory"),
        (["--junit", "scenario.json"], "this command already reads or writes that file"),
        (["--history", "scenario.json/kept"], "cannot make this folder"),
        (["senario.json"], 'senario.json: cannot read it: No such file or directory\n  did you mean "scenario.json"?'),
    ],
)
def test_a_bad_option(misstep, arguments, message):
    assert_refused(misstep.run({}, *arguments), message)
    assert [path.name for path in misstep.folder.iterdir()] == ["scenario.json"]


def test_an_unknown_command_or_name(misstep):
    assert_refused(misstep("rnu"), 'unknown command "rnu"\n  did you mean "run"?')
    assert_refused(misstep("list", "falts"), 'did you mean "faults"?')
    assert_refused(misstep("explain", "state-finit"), 'did you mean "state-finite"?')
