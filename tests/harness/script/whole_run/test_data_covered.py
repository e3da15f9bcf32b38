import pytest
from marks import rows

SHARDED = "sampler = DistributedSampler(data{}); loader = DataLoader(data, 8, sampler=sampler)"
SET_EPOCH = "sampler.set_epoch(epoch)"
STREAM = """
    class Stream(IterableDataset):
        def __iter__(self):
            return (data[i] for i in {})
    loader = DataLoader(Stream(), 16, num_workers=2)
"""
NOISY = """
    import numpy as np
    own = np.random.default_rng(0)
    class Noisy(Dataset):
        def __len__(self):
            return len(data)
        def __getitem__(self, i):
            return data[i][0] + float({}) / 10, data[i][1]
    loader = DataLoader(Noisy(), 16, num_workers=2, {})
"""
CASES = {
    "shuffled": (None, 1, {}),
    "in-order": (None, 1, {"setup": "loader = DataLoader(data, 24, drop_last=True)"}),
    "with-replacement": (None, 1, {"setup": "loader = DataLoader(data, 16, sampler=RandomSampler(data, True))"}),
    "seeded-each-epoch": ("warning same-order", 1, {"epoch": "torch.manual_seed(1)"}),
    "starts-over": (
        "warning same-start",
        1,
        {"setup": "loader = DataLoader(data, 16)", "step": "if steps % 2 == 0: break"},
    ),
    "off-by-one": (
        "warning repeats",
        1,
        {"setup": "loader = DataLoader(data, batch_sampler=[range(i, i + 16) for i in range(0, 113, 15)])"},
    ),
    "sharded": (None, 2, {"setup": SHARDED.format(""), "epoch": SET_EPOCH}),
    "no-set-epoch": ("warning same-order", 2, {"setup": SHARDED.format("")}),
    "seeded-by-rank": ("warning ranks-overlap", 2, {"setup": SHARDED.format(", seed=rank"), "epoch": SET_EPOCH}),
    "too-many-shards": ("warning left-out", 2, {"setup": SHARDED.format(", 4, rank"), "epoch": SET_EPOCH}),
    "data-set-of-its-own": (None, 2, {"setup": "loader = DataLoader(Subset(data, range(rank, 128, 2)), 8, True)"}),
    "not-sharded": ("warning ranks-overlap", 2, {"built": "torch.manual_seed(rank)"}),
    "stream": (None, 1, {"setup": STREAM.format("range(get_worker_info().id, 128, 2)")}),
    "stream-in-each-worker": ("warning workers-overlap", 1, {"setup": STREAM.format("range(128)")}),
    "augmented": (None, 1, {"setup": NOISY.format("np.random.rand() + random.random()", "shuffle=True")}),
    "seeded-by-sample": (None, 1, {"setup": NOISY.format("np.random.seed(i) or np.random.rand()", "")}),
    "one-generator": ("warning same-draws", 1, {"setup": NOISY.format("own.random()", "shuffle=True")}),
    "seeded-by-worker": (
        "warning same-draws",
        1,
        {"setup": NOISY.format("random.random()", "worker_init_fn=random.seed")},
    ),
}
IN_CI = ("shuffled", "in-order", "with-replacement")
ANY_TORCH = ("no-set-epoch", "one-generator")


@pytest.mark.parametrize("name", rows(CASES, IN_CI, ANY_TORCH))
def test_data_covered(loop, check, name):
    finding, ranks, parts = CASES[name]
    check(loop("--ranks", ranks, **parts), "data-covered", finding)
