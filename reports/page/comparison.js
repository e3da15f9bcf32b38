// Several runs side by side, and laid over each other.

function comparisonVerdict({ pairs }) {
  return ["different", "inconclusive"].find((word) => pairs.some((pair) => pair.verdict === word)) ?? "equivalent";
}

function describeRuns(labels, runs, x) {
  const lines = runs.map(({ windows }, index) => {
    const window = windowAt(windows, x);
    if (!window) return [seriesKey(index, labels[index]), " has ended"];
    const faults = [...new Set(window.batches.flatMap((batch) => batch.faults))];
    const figures = [window.applied ? "applied" : "skipped", `loss ${numberText(window.loss)}`,
      window.norm !== null && `gradient norm ${numberText(window.norm)}`,
      window.scale !== 1 && `scale ${numberText(window.scale)}`, faults.length > 0 && `${faults.join(", ")} injected`];
    return [seriesKey(index, labels[index]), ` ${figures.filter(Boolean).join(", ")}`];
  });
  return [el("b", `window ${whole(Math.floor(x))}`), ...lines];
}

/** Each pair in the colour of its second run, with its tolerance dotted. */
function gapPlot(view, pairs, marks) {
  const itemsOf = (pair) => pair.gaps.map(([index, gap, allowed]) => ({ x: index + 0.5, gap: decoded(gap), allowed }));
  const all = pairs.map(itemsOf);
  const gaps = all.map((items) => ({ items, value: (item) => item.gap }));
  const limits = all.map((items) => ({ items, value: (item) => item.allowed, colour: "faint", dashes: [2, 3] }));
  const options = { marks, log: true, note: "from the first run; grey: the tolerance" };
  return plot(view, "Gradient distance", [{ items: [] }, ...gaps, ...limits], options);
}

function comparisonCharts(labels, runs, pairs, view) {
  const lanes = runs.map(({ windows }, index) => windowLane(labels[index], windows, true));
  const marks = [];
  pairs.forEach((pair, index) => {
    if (pair.verdict !== "different") return;
    const mark = { x: Math.min(pair.window + 0.5, view.end), name: `parts from ${labels[0]}`, colour: "bad" };
    lanes[index + 1].findings.push(mark);
    marks.push(mark);
  });
  const windows = runs.map((run) => run.windows);
  const losses = windows.map((items) => ({ items, value: (window) => window.loss }));
  const longest = Math.max(...labels.map((label) => label.length));
  return el(
    "section.charts",
    el("h3", "Timeline"),
    view.controls(),
    timeline(view, lanes, Math.max(LEFT_MARGIN, Math.min(16 + 6.5 * longest, innerWidth / 4))),
    el("div.legend", labels.map((label, index) => seriesKey(index, label))),
    el("div.plots", plot(view, "Loss", losses, { marks, note: "of each window" }), gapPlot(view, pairs, marks),
      windowPlots(view, windows, marks)),
  );
}

function comparisonPage(report, comparison) {
  const labels = comparison.results[0].slice(1);
  const runs = comparison.runs.map((id) => readRun(report, { id }));
  const end = Math.max(...runs.map((run) => run.end));
  const view = end > 0 ? new View(end, (x) => describeRuns(labels, runs, x)) : null;
  const charts = view && comparisonCharts(labels, runs, comparison.pairs, view);
  const pairCard = (pair) => {
    const click = () => {
      view.showAround(pair.window);
      charts.scrollIntoView({ block: "start" });
    };
    const button = view && pair.window !== null && el("button", { click }, "Show");
    const words = el("p", pair.sentence, pair.trace && [el("br"), el("b", pair.trace)]);
    return el(`div.finding.pair.${pair.verdict}`, badge(pair.verdict), words, button);
  };
  const linked = ([head, ...rows]) => [
    [head[0], ...labels.map((label, index) => el("a", { href: `#run-${comparison.runs[index]}` }, label))],
    ...rows,
  ];
  const cell = (text, _row, _column, row) => el(text === row[1] || row[0] === "time" ? "td" : "td.differs", text);
  const element = el(
    "article",
    el("h2", badge(comparisonVerdict(comparison)), el("span", comparison.name || "Comparison")),
    comparison.pairs.map(pairCard),
    el("h3", "Results", el("span.note", `bold where they differ from ${labels[0]}`)),
    table(linked(comparison.results), cell),
    charts,
    el("h3", "Settings that differ"),
    comparison.settings.length > 1 ? table(comparison.settings, cell) : el("p.note", "None."),
  );
  return { element, view };
}

/** Scenarios down the side and presets across. */
function gridPage(report) {
  const runs = new Map(report.runs.map((run) => [run.id, run]));
  const cell = (text, row, column) => {
    const run = runs.get(report.comparisons[row].runs[column]);
    const harmed = Object.values(run.verdicts).includes("violated");
    const kind = harmed ? "td.harmed" : run.outcome === "completed" ? "td" : "td.ended";
    return el(kind, el("a.plain", { href: `#run-${run.id}` }, spaced(text).replace("loses ", "loses\u00a0")));
  };
  const [head, ...rows] = report.grid;
  const linked = rows.map(([name, ...cells], index) => [el("a", { href: `#comparison-${index}` }, name), ...cells]);
  const note = "A cell names the violated properties, or how the run ended early, or the samples that it lost.";
  return { element: el("article.grid", el("h2", "All scenarios"), el("p.note", note), table([head, ...linked], cell)) };
}
