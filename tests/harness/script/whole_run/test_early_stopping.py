import pytest

SETUP = "epochs, best, waited = 10, {}, 0"
STOPS = """
    metric = {}
    if {}:
        best, waited = metric, 0
        if rank == 0: save("best.pt")
    elif (waited := waited + 1) == 3:
        break
"""
ACCURACY = "torch.no_grad()(lambda: (model(held_out).argmax(1) == held_labels).float().mean().item())()"
WITH_GRAPH = "F.cross_entropy(model(held_out), held_labels).item()"
NAN = {("checkpoint-kept", "nan-as-best"), ("patience-exact", "nan-resets-patience")}


def causes_in(done):
    return {(finding["property"], finding["cause"]) for finding in done.report["findings"]}


@pytest.mark.parametrize(
    ("start", "metric", "is_better", "causes"),
    [
        ("math.inf", "evaluate()", "metric < best", set()),
        pytest.param("math.inf", "evaluate()", "not metric >= best", NAN, marks=pytest.mark.any_torch),
        ("math.inf", "evaluate()", "metric <= best", {("patience-exact", "tie-resets-patience")}),
        ("0", "evaluate()", "metric > best", {("checkpoint-kept", "worse-as-best")}),
        ("0", ACCURACY, "metric > best", set()),
        ("0", ACCURACY, "metric >= best", {("patience-exact", "tie-resets-patience")}),
        ("math.inf", WITH_GRAPH, "metric < best", set()),
        ("math.inf", WITH_GRAPH, "not metric >= best", NAN),
    ],
    ids=["sound", "nan-is-best", "tie", "inverted", "accuracy", "accuracy-tie", "graph", "graph-nan-is-best"],
)
def test_the_best_checkpoint_and_the_patience_follow_the_metric(loop, start, metric, is_better, causes):
    done = loop("--filter", "*_metric@*", setup=SETUP.format(start), end=STOPS.format(metric, is_better))
    assert causes_in(done) == causes, done.out
    assert len(done.scenarios) == (1 if metric == ACCURACY else 2)


@pytest.mark.full
@pytest.mark.parametrize(("is_better", "causes"), [("metric < best", set()), ("not metric >= best", NAN)])
def test_the_first_best_may_be_saved_by_a_line_of_its_own(loop, is_better, causes):
    first = '    if not epoch:\n        best = evaluate(); save("best.pt"); continue'
    done = loop("--filter", "nan_metric@*", setup=SETUP.format(None), end=first + STOPS.format("evaluate()", is_better))
    assert causes_in(done) == causes, done.out


def test_a_loop_that_only_logs_its_metric_has_nothing_to_get_wrong(loop):
    end = "torch.save([model.state_dict(), torch.tensor(evaluate())], 'part'); os.replace('part', 'last.pt')"
    done = loop("--filter", "*_metric@*", end=end)
    assert (len(done.scenarios), causes_in(done)) == (2, set()), done.out


def stop_on_two_ranks(loop, is_summed, *options):
    setup = f"""
        {SETUP.format("math.inf")}
        epochs = 6
        held_out, held_labels = held_out[rank::2], held_labels[rank::2]
        loader = DataLoader(Subset(data, range(rank, 128, 2)), 8)
        def shared(metric):
            if {is_summed}: torch.distributed.all_reduce(metric)
            return metric.item()
    """
    end = STOPS.format("shared(torch.tensor(evaluate()))", "metric < best")
    return loop("--ranks", 2, "--filter", "*/rank1", "--tag", "flat_metric", *options, setup=setup, end=end)


@pytest.mark.parametrize("is_summed", [True, False])
def test_all_ranks_stop_together(loop, is_summed):
    done = stop_on_two_ranks(loop, is_summed)
    assert {name for name, _ in causes_in(done)} == (set() if is_summed else {"no-deadlock"}), done.out


@pytest.mark.full
@pytest.mark.parametrize(("catalogue", "code"), [(2, 0), (3, 1)])
def test_a_baseline_does_not_fail_on_a_fault_that_it_predates(misstep, loop, catalogue, code):
    clean = {"name": "clean", "faults": [], "findings": []}
    baseline = misstep.write("old.json", {"format": 1, "catalogue": catalogue, "scenarios": [clean]})
    done = stop_on_two_ranks(loop, False, "--baseline", baseline)
    assert (done.code, len(done.report["findings"])) == (code, 1), done.out


@pytest.mark.parametrize(
    ("declared", "is_right"), [('{"patience": 3}', True), ('{"patience": 2}', False), ("null", False)]
)
def test_a_declared_patience_is_checked(loop, declared, is_right):
    parts = {"setup": SETUP.format("math.inf"), "end": STOPS.format("evaluate()", "metric < best")}
    done = loop("--filter", "flat_metric@*", "--set", f"trainer.early_stop={declared}", **parts)
    assert causes_in(done) == (set() if is_right else {("patience-exact", "early-stop-not-as-declared")}), done.out
    assert "the declared `early_stop`" not in done.out
