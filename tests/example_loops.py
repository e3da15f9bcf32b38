"""What misstep must say of the loops in harness/probe/examples/loops/, wherever they were built."""

from typing import NamedTuple


class Example(NamedTuple):
    options: tuple
    case: str
    violated: str


EXAMPLES = {
    "loss-scale": Example((), "grad_overflow:lasting@2", "accumulation-exact"),
    "ranks": Example(("--ranks", 2), "nan_loss@2/rank1", "no-deadlock"),
    "memory": Example((), "nan_loss@2", "memory-released"),
    "resume": Example(("--resume", ""), "preempt@10", "resume-identical"),
    "early-stop": Example((), "nan_metric@7-", "checkpoint-kept"),
}


def check_example(misstep, program, name, *options):
    command = ("test", *EXAMPLES[name].options, *options, "--", program, name)
    sound = misstep(*command)
    assert (sound.code, sound.report["findings"]) == (0, []), sound.out
    assert any(EXAMPLES[name].violated in case["evidence"] for case in sound.report["scenarios"]), sound.out
    careless = misstep(*command, "--careless")
    (error,) = [finding for finding in careless.report["findings"] if finding["severity"] == "error"]
    assert (careless.code, error["property"]) == (1, EXAMPLES[name].violated), careless.out
    assert f"{name.replace('-', '_')}.cpp:" in error["source"]
