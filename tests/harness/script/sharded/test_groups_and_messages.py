"""Collectives in subgroups, and sends and receives."""

import pytest
from marks import rows

LOOP = """
    import torch.distributed as dist
    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    pair = dist.new_group([0, 1])
    model, note = nn.parallel.DistributedDataParallel(model), torch.zeros(1)
    torch.manual_seed(rank)
    for _ in range(6):
        x, y = draw()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        {}
        if finite():
            optimizer.step()
        optimizer.zero_grad()
"""
FIRST, SECOND = "(dist.send, dist.recv)[rank](note, 1 - rank)", "(dist.recv, dist.send)[rank](note, 1 - rank)"
BOTH = "[dist.P2POp(op, note.clone(), 1 - rank) for op in (dist.irecv, dist.isend)]"
# The ranks, the line, and the words of its deadlock.
TALKS = {
    "subgroup": (3, "rank < 2 and dist.all_reduce(note, group=pair)", None),
    "subgroup-left-out": (3, "rank < 2 and loss.isfinite() and dist.all_reduce(note, group=pair)", "of ranks 0, 1"),
    "in-turn": (2, f"{FIRST}, {SECOND}", None),
    "batched": (2, f"[work.wait() for work in dist.batch_isend_irecv({BOTH})]", None),
    "both-receive-first": (2, "dist.recv(note, 1 - rank), dist.send(note, 1 - rank)", "recv from rank 1"),
    "send-left-out": (2, f"loss.isfinite() and {FIRST}", "recv from rank 0"),
}


@pytest.mark.parametrize("name", rows(TALKS, in_ci=["in-turn", "send-left-out"]))
def test_a_deadlock_is_found_with_its_line_and_only_where_there_is_one(misstep, python, script, found, name):
    ranks, line, words = TALKS[name]
    done = misstep("test", "--ranks", ranks, "--case", "nan_loss@2/rank0", "--", python, script(LOOP.format(line)))
    if words is None:
        assert (done.code, found(done)) == (0, set()), done.out
    else:
        (finding,) = (each for each in done.report["findings"] if each["property"] == "no-deadlock")
        assert done.code == 1 and words in finding["message"] and "train.py:22" in finding["message"], done.out
