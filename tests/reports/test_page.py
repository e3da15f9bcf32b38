"""The HTML page: as a file, and then in a browser."""

import json
import re
import shutil
from html.parser import HTMLParser

import pytest
from chromium import Chromium
from executable import Misstep

MARKUP = "</script><img src=x onerror=alert(1)><!-- & \"'</noscript></pre>"
SUITE = {
    "a-good": {"tags": ["quiet"]},
    "b-absent": {"device": "cuda"},
    "c-bad": {
        "defect": "missing-division",
        "trainer": {"accumulation": 2, "ranks": 2, "precision": "fp16", "scaler": {"initial": 1024}},
        "workload": {"samples": 320},
        "faults": [{"kind": "grad_overflow", "batch": 21, "rank": 1}],
    },
    "d-odd": {"name": "d" + MARKUP, "about": MARKUP, "tags": [MARKUP]},
    "e-dead": {"faults": [{"kind": "rank_kill", "batch": 0}], "expect": {"outcome": "crashed"}},
}
PLOTS = ["Loss", "Batch weight", "Gradient norm", "Loss scale", "Peak memory", "Learning rate"]


@pytest.fixture(scope="module")
def suite(tmp_path_factory):
    misstep = Misstep(tmp_path_factory.mktemp("page"))
    files = [misstep.write(f"{name}.json", scenario) for name, scenario in SUITE.items()]
    result = misstep("run", *files, "--html", "page.html", env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.code == 1
    return misstep.folder / "page.html", result.scenarios


@pytest.fixture(scope="module")
def chromium(tmp_path_factory):
    program = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not program:
        pytest.skip("Chromium is not installed")
    browser = Chromium(program, tmp_path_factory.mktemp("profile"))
    yield browser
    browser.close()


@pytest.fixture
def browser(chromium):
    yield chromium
    assert chromium.complaints() == []


def embedded(page, name):
    return json.loads(re.search(rf'id="{name}">(.*?)</script>', page.read_text())[1])


def test_the_file_holds_the_results_failures_first_and_refers_to_nothing(suite):
    page, scenarios = suite
    tags = []
    parser = HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.feed(page.read_text())
    assert " ".join(sorted({tag for tag, _ in tags})) == "body h1 head html meta noscript p pre script style title"
    assert not [attributes for _, attributes in tags if {"src", "href"} & attributes.keys()]
    assert not re.search(r"https?:|url\(|@import|innerHTML", page.read_text())

    runs = embedded(page, "report")["runs"]
    assert [run["name"] for run in runs] == ["c-bad", "b-absent", "a-good", "d" + MARKUP, "e-dead"]
    windows = embedded(page, f"windows-{runs[0]['id']}")
    for row, window in zip(windows, scenarios["c-bad"]["windows"], strict=True):
        assert row[:3] == [window["index"], window["applied"], window["scale"]]
        assert [batch[4] for batch in row[6]] == pytest.approx([batch["weight"] for batch in window["batches"]])
    assert max(row[5] for row in windows) == scenarios["c-bad"]["peak_bytes"]


def test_a_page_that_cannot_be_written_stops_the_command_before_it_runs(misstep):
    for arguments in (("--html", "missing/page.html"), ("--html", "same", "--junit", "same")):
        result = misstep.run({}, *arguments)
        assert (result.code, result.out) == (2, "")
        assert "--html" in result.err


def painted(browser, chart, colour):
    """The pixel columns and rows of a chart that have one of the style sheet's colours."""
    return browser.value(f"""(() => {{
        const canvas = document.querySelector('canvas[aria-label="{chart}"]');
        const wanted = parseInt(getComputedStyle(canvas).getPropertyValue("--{colour}").slice(1), 16);
        const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
        copy.drawImage(canvas, 0, 0);
        const {{data, width}} = copy.getImageData(0, 0, canvas.width, canvas.height);
        const found = [];
        for (let i = 0; i < data.length; i += 4) {{
            const pixel = data[i] << 16 | data[i + 1] << 8 | data[i + 2];
            if (data[i + 3] > 250 && pixel === wanted) found.push([i / 4 % width / width, Math.floor(i / 4 / width)]);
        }}
        return found;
    }})()""")


@pytest.mark.full
@pytest.mark.parametrize(("width", "scheme"), [(1400, "light"), (380, "dark")])
def test_the_page_opens_on_the_failure_and_draws_it(browser, suite, width, scheme):
    page, scenarios = suite
    browser.open(page, width=width, scheme=scheme)
    assert browser.texts("h2") == ["failedc-bad"]
    assert browser.texts(".finding b") == ["accumulation-exact"]
    assert browser.texts(".command code") == [scenarios["c-bad"]["replay"]]
    assert browser.value("document.documentElement.scrollWidth") <= width
    for plot in PLOTS:
        assert painted(browser, plot, "series-0"), plot

    # The fault is in window 10 of 20, on the last of three lanes, and the violation in window 0.
    for colour, rows in (("skipped", range(34)), ("fault", range(68, 102))):
        pixels = painted(browser, "Timeline", colour)
        assert pixels
        assert all(0.5 < across < 0.66 and row in rows for across, row in pixels)
    assert any(across < 0.25 and 34 <= row < 51 for across, row in painted(browser, "Timeline", "bad"))
    browser.set_scheme("dark" if scheme == "light" else "light")
    browser.settle()
    assert painted(browser, "Timeline", "applied")


@pytest.mark.full
def test_pointing_zooming_and_paging(browser, suite):
    browser.open(suite[0])
    browser.mouse("Moved", ".timeline canvas", across=0.565)
    assert browser.texts(".tip div")[0] == "window 10, skipped"
    assert "grad_overflow injected" in browser.texts(".tip div")[-1]
    assert len(browser.texts(".batches tbody tr")) == 50
    browser.click(".batches button")
    assert len(browser.texts(".batches tbody tr")) == 30

    for action, across in (("Pressed", 0.55), ("Moved", 0.6), ("Released", 0.6)):
        browser.mouse(action, ".timeline canvas", across=across)
    assert browser.texts(".range") == ["windows 10 to 11 of 20"]
    assert browser.texts(".batches td:nth-child(6)") == ["0"] * 4 + ["0.5"] * 4
    browser.click(".finding button")
    assert browser.texts(".range") == ["windows 0 to 11 of 20"]


@pytest.mark.full
def test_every_run_opens_and_users_text_stays_text(browser, suite):
    browser.open(suite[0])
    for place, name in enumerate(browser.value("[...document.querySelectorAll('.name')].map(e => e.firstChild.data)")):
        browser.click(f".list a:nth-child({place + 1})")
        assert browser.texts("h2 span")[1] == name
    browser.click(".list a:nth-child(4)")
    assert (browser.texts("h2 span")[1], browser.texts(".about")) == ("d" + MARKUP, [MARKUP])
    assert browser.texts("img") == []


@pytest.mark.full
def test_a_comparison_overlays_its_runs(browser, misstep):
    scenario = misstep.write("a.json", {"name": MARKUP, "faults": [{"kind": "nan_loss", "batch": 12}]})
    misstep("compare", scenario, "--presets", "safe,lightning", "--html", "page.html")
    browser.open(misstep.folder / "page.html")
    assert browser.texts("h2 span") == ["different", MARKUP]
    assert browser.texts(".pair p")[0].startswith("lightning parts from safe in window")
    assert "state-finite" in browser.texts("td.differs")
    assert painted(browser, "Gradient norm", "series-0")
    assert painted(browser, "Gradient norm", "series-1")
    browser.click("thead a")
    assert browser.texts("h2 span") == ["passed", MARKUP + "[trainer.preset=safe]"]

    misstep("compare", scenario, misstep.write("b.json", {}), "--presets", "safe,lightning", "--html", "page.html")
    browser.open(misstep.folder / "page.html")
    assert browser.texts("td") == ["loses\xa04", "state-finite", "ok", "ok"]


@pytest.mark.full
def test_a_thousand_scenarios_can_be_searched(browser, misstep):
    matrix = {"seed": list(range(999))}
    misstep.write("a.json", {"rerun": False, "workload": {"samples": 16, "width": 4}, "matrix": matrix})
    misstep("run", "a.json", misstep.write("z.json", SUITE["c-bad"]), "--html", "page.html")
    browser.open(misstep.folder / "page.html")
    assert (browser.texts(".chips button"), browser.texts("h2")) == (["1 failed", "999 passed"], ["failedz"])
    browser.click("nav input")
    browser.call("Input.insertText", text="seed=99")
    assert len(browser.texts(".list a:not([hidden])")) == 10
    browser.click(".chips button")
    assert browser.texts(".list a:not([hidden])") == []


@pytest.mark.full
def test_one_bad_batch_shows_among_a_hundred_thousand(browser, misstep):
    workload = {"samples": 100000, "batch_size": 1, "width": 2, "depth": 1}
    faults = [{"kind": "nan_loss", "batch": 77777}]
    misstep.run(
        {"rerun": False, "timeout": 800, "workload": workload, "trainer": {"accumulation": 4}, "faults": faults},
        "--html",
        "p.html",
    )
    assert (misstep.folder / "p.html").stat().st_size < 6e6
    browser.open(misstep.folder / "p.html")
    pixels = painted(browser, "Timeline", "bad")
    assert pixels
    assert all(0.77 < across < 0.8 for across, _ in pixels)
    assert browser.value("document.querySelectorAll('*').length") < 1000
