from pathlib import Path


def test_a_stored_history_with_a_restart_is_judged(misstep):
    entry = misstep("check", Path(__file__).with_name("history-1-restart.jsonl")).only
    assert (entry["status"], entry["properties"]["resume-identical"], entry["batches_run"]) == ("passed", "held", 4)
