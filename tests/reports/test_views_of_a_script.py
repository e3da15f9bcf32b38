"""One `misstep test` of a careless script, as GitHub, the page and the schemas see it."""

import shutil
import sys

import pytest
from executable import ROOT, Misstep
from test_github import on_github
from test_page import browser, chromium  # noqa: F401
from test_schemas import check_history, validator

CASES = ("--case", "nan_loss@4", "--case", "nan_loss@5")


@pytest.fixture(scope="module")
def tested(tmp_path_factory):
    misstep = Misstep(tmp_path_factory.mktemp("script"))
    shutil.copy(ROOT / "tests/harness/compare/options_loop.py", misstep.folder / "train, 2.py")
    command = sys.executable, "train, 2.py", "--batch", "4", "--accumulation", "2", "--summed"
    return misstep, *on_github(misstep, "test", *CASES, "--html", "page.html", "--history", "kept", "--", *command)


def test_each_cause_is_annotated_once_at_its_line(tested):
    misstep, result, annotations, summary = tested
    assert result.code == 1
    lines = (misstep.folder / "train, 2.py").read_text().splitlines()
    (error,) = [annotation for annotation in annotations if "error" in annotation]
    assert (error["title"], error["file"]) == ("nan_loss@4 (state-finite)", "train, 2.py")
    assert lines[int(error["line"]) - 1].strip() == "optimizer.step()"
    assert any("warning" in annotation for annotation in annotations)
    assert len(annotations) == len(result.report["findings"])
    assert summary.count("error[state-finite]") == 1
    assert result.report["loop"][0].split(",")[0] in summary


def test_its_report_and_histories_fit_the_schemas(tested):
    misstep, result, _, _ = tested
    validator("report").validate(result.report)
    assert check_history(misstep.folder / result.report["scenarios"][0]["history"])


@pytest.mark.full
def test_the_page_opens_with_the_loop_and_each_cause(tested, browser):  # noqa: F811
    misstep, result, _, _ = tested
    browser.open(misstep.folder / "page.html")
    assert len(browser.texts(".introduction .loop dd")) == len(result.report["loop"])
    assert browser.texts(".finding .line b") == [finding["property"] for finding in result.report["findings"]]
    browser.click(".finding a")
    assert browser.texts("h2 span") == ["failed", "nan_loss@4"]


@pytest.mark.full
def test_a_capsules_replay_has_a_page_and_fits_the_schema(misstep, browser):  # noqa: F811
    script = "import torch\nm = torch.nn.Linear(2, 1)\no = torch.optim.SGD(m.parameters(), lr=0.1)\n"
    script += "for x in (1.0, 1.0, 0.0):\n    m(torch.tensor([x, 1.0]).log()).sum().backward()\n    o.step()\n"
    misstep("watch", "--out", "capsules", "--", sys.executable, misstep.write("train.py", script))
    (capsule,) = (misstep.folder / "capsules").iterdir()
    result = misstep("replay", capsule, "--html", "page.html")
    validator("report").validate(result.report)
    browser.open(misstep.folder / "page.html")
    assert browser.texts("h2 span") == [result.only["status"], result.only["name"]]
    assert browser.texts(".panel summary") == ["Capsule", "Diagnosis"]
