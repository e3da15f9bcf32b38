// One run: what was found, how to run it again, and what happened window by window.

const BATCHES_PER_PAGE = 50;
const FINDING_COLOURS = { violation: "bad", expected: "memory", warning: "memory", known: "memory" };
const PROTECTION = {
  cures: "`misstep protect` cures it",
  softens: "under `misstep protect` the run survives it, and it stays as a warning",
  leaves: "`misstep protect` does not cure it",
};

function findingKind(run, finding) {
  if (finding.known) return "known";
  return finding.severity === "warning" ? "warning" : run.expected.includes(finding.property) ? "expected" : "violation";
}

function findingCard(run, finding, show, ...extras) {
  const kind = findingKind(run, finding);
  const more = finding.occurrences > 1 ? `and ${whole(finding.occurrences - 1)} more like it` : "";
  return el(
    `div.finding.${kind}`,
    el("div.line", badge(kind), el("b", finding.property), el("span.note", [placeText(finding), more].filter(Boolean).join(", ")),
      show && el("button", { click: show }, "Show")),
    el("p", prose(finding.message)),
    finding.source && el("p", el("span.note", "At "), el("code", finding.source),
      finding.library && [el("span.note", ", in the library at "), el("code", finding.library)]),
    finding.fix && el("p", el("span.note", "Fix: "), prose(finding.fix)),
    finding.fix_code && el("pre.output", finding.fix_code),
    finding.protect && el("p", el("span.note", "Protect: "), prose(PROTECTION[finding.protect])),
    finding.hidden_by && el("p.note", `New, and it fails nothing: the baseline's worse error of ${finding.hidden_by} hid it.`),
    extras,
  );
}

function originText(origin) {
  const words = [`batch ${origin.batch}, rank ${origin.rank}, ${origin.phase}`, origin.module && ` of ${origin.module}`,
    origin.op && `, from ${origin.op}`, origin.source && ` at ${origin.source}`, origin.library && ` (${origin.library})`];
  return `${words.filter(Boolean).join("")} (${origin.injected ? "injected" : "arose by itself"})`;
}

function restartText({ batch, resumedAt }) {
  return `killed at batch ${batch}, ${resumedAt === null ? "not resumed" : `resumed at window ${resumedAt}`}`;
}

function runFacts(run, data) {
  const applied = data.windows.filter((window) => window.applied).length;
  const brief = run.reason.length <= 24;
  const facts = {
    Outcome: run.cut ? "ended by misstep" : spaced(run.outcome) + (run.reason && brief ? ` (${run.reason})` : ""),
    "Windows applied": data.end > 0 && `${whole(applied)} of ${whole(data.windows.length)}`,
    Batches: run.batches > 0 && whole(run.batches),
    "Ran in": [run.precision, run.device].filter(Boolean).join(" on ") + (run.redirected ? ", redirected from CUDA" : ""),
    "Final scale": run.precision === "fp16" && run.finalScale !== null && numberText(decoded(run.finalScale)),
    "Peak memory": run.peak > 0 && bytesText(run.peak),
    "Held-out accuracy": run.accuracy !== null && `${(100 * run.accuracy).toFixed(1)}%`,
    Time: `${run.seconds.toFixed(2)} s`,
  };
  const sentences = {
    Reason: !brief && !run.cut && run.reason,
    Faults: run.faults.map(({ kind, fired }) => `${kind} fired ${fired === 1 ? "once" : `${whole(fired)} times`}`).join(", "),
    Reaction: run.reaction,
    Restarts: run.restarts.map(restartText).join("; "),
    "First non-finite value": run.origin && originText(run.origin),
  };
  const list = (items, selector) =>
    Object.entries(items).map(([name, text]) => text && el(selector, el("dt", name), el("dd", text)));
  return el("dl.facts", list(facts, "div"), list(sentences, "div.long"));
}

function describeMoment(run, data, x) {
  const window = windowAt(data.windows, x);
  if (!window) return [];
  const batches = window.batches.filter((batch) => Math.abs(batch.x - x) <= batch.width / 2).slice(0, 8);
  const figures = [`scale ${numberText(window.scale)}`, window.norm !== null && `gradient norm ${numberText(window.norm)}`,
    window.peak !== null && `peak ${bytesText(window.peak)}`];
  return [
    el("b", `window ${whole(window.index)}, ${window.applied ? "applied" : "skipped"}`),
    figures.filter(Boolean).join(", "),
    ...batches.map((batch) => [
      `rank ${batch.rank}, batch ${batch.batch}: loss ${numberText(batch.loss)}, weight ${numberText(batch.weight)}`,
      batch.state !== "ok" && `, ${spaced(batch.state)}`,
      batch.faults.length > 0 && el("b", `; ${batch.faults.join(", ")} injected`),
    ]),
    ...run.findings.filter((finding) => finding.window === window.index).map((finding) => el("b", `◆ ${finding.property}`)),
  ];
}

/** The batches in view, a page at a time. */
function batchTable(view, data) {
  const holder = el("div.batches");
  const row = (batch, opens) =>
    el(`tr${opens ? ".opens" : ""}${batch.faults.length > 0 || batch.state !== "ok" ? ".notable" : ""}`,
      el("td", opens && `${whole(batch.window.index)} ${batch.window.applied ? "applied" : "skipped"}`),
      [batch.rank, batch.batch, batch.units].map((count) => el("td.number", whole(count))),
      [batch.loss, batch.weight].map((value) => el("td.number", numberText(value))),
      el("td", spaced(batch.state)),
      el("td", batch.faults.join(", ")));
  const headings = ["window", "rank", "batch", "units", "loss", "weight", "state", "faults"].map((name, i) =>
    el(i >= 1 && i <= 5 ? "th.number" : "th", { scope: "col" }, name));
  const fill = (first) => {
    const windows = data.windows.slice(firstFrom(data.windows, view.from), firstFrom(data.windows, view.to));
    const batches = windows.flatMap((window) => window.batches);
    const page = batches.slice(first, first + BATCHES_PER_PAGE);
    const turn = (text, to) => to >= 0 && to < batches.length && el("button", { click: () => fill(to) }, text);
    holder.replaceChildren(
      el("div.scrolls", el("table", el("thead", el("tr", headings)),
        el("tbody", page.map((batch, i) => row(batch, batch.window !== page[i - 1]?.window))))),
      el("div.controls", turn("Previous", first - BATCHES_PER_PAGE), turn("Next", first + BATCHES_PER_PAGE),
        el("span.note", `${whole(first + 1)} to ${whole(first + page.length)} of ${counted(batches.length, "batch", "batches")} in view`)),
    );
  };
  view.onMove = () => fill(0);
  fill(0);
  return holder;
}

function runCharts(run, data, view) {
  const lanes = [windowLane("updates", data.windows, false), ...data.ranks.map(rankLane)];
  const marks = [];
  for (const { resumedAt } of run.restarts) {
    if (resumedAt === null) continue;
    const mark = { x: resumedAt, name: "resumed", colour: "split" };
    lanes[0].findings.push(mark);
    marks.push(mark);
  }
  // A violation is drawn last, over whatever shares its place.
  const last = (finding) => findingKind(run, finding) === "violation";
  for (const finding of [...run.findings].sort((a, b) => last(a) - last(b))) {
    const name = findingKind(run, finding);
    const mark = { x: placeOf(data, finding), name: name === "expected" ? "expected violation" : name, colour: FINDING_COLOURS[name] };
    if (mark.x === null) continue;
    (lanes[(finding.rank ?? -1) + 1] ?? lanes[0]).findings.push(mark);
    marks.push(mark);
  }
  const byRank = (key) => data.ranks.map((items) => ({ items, value: (batch) => batch[key] }));
  const keys = data.ranks.slice(0, SERIES_COLOURS).map((_, rank) => seriesKey(rank, `rank ${rank}`));
  return el(
    "section.charts",
    el("h3", "Timeline"),
    view.controls(),
    timeline(view, lanes),
    data.ranks.length > 1 && el("div.legend", el("span.note", "Loss and weight:"), keys),
    el("div.plots",
      plot(view, "Loss", byRank("loss"), { marks, note: "of each batch" }),
      plot(view, "Batch weight", byRank("weight"), { marks, fromZero: true, note: "measured in its update" }),
      windowPlots(view, [data.windows], marks)),
  );
}

function propertyList(report, run) {
  const items = Object.entries(run.verdicts).map(([name, verdict]) =>
    el("li", { title: report.statements[name] ?? "" }, name,
      el("span", verdict === "held" && el("span.note", `${run.evidence[name]} `), badge(verdict))));
  return el("ul.properties", items);
}

/** Returns the element, and the view that must be repainted when the colours change. */
function runPage(report, run) {
  const data = readRun(report, run);
  const view = data.end > 0 ? new View(data.end, (x) => describeMoment(run, data, x)) : null;
  const charts = view && runCharts(run, data, view);
  const shower = (x) =>
    x !== null && (() => {
      view.showAround(x);
      charts.scrollIntoView({ block: "start" });
    });
  // A finding has told of each violation already.
  const problems = run.problems.filter((problem) => !problem.endsWith(" was violated"));
  const element = el(
    "article",
    el("h2", badge(run.status), el("span", run.name)),
    run.about && el("p.about", run.about),
    run.findings.map((finding) => findingCard(run, finding, shower(placeOf(data, finding)))),
    problems.map((problem) => el(`div.finding.${run.status === "failed" ? "violation" : "warning"}`, el("p", prose(problem)))),
    run.output && el("pre.output", run.output),
    run.notes.map((note) => el("p", el("span.note", "Note: "), prose(note))),
    run.outcome && runFacts(run, data),
    run.replay && [el("h3", "Replay"), commandBox(run.replay)],
    charts,
    run.outcome && [el("h3", "Properties"), propertyList(report, run),
      run.notTested.map((what) => el("p", el("span.note", "Not tested: "), prose(what)))],
    view && [el("h3", "Batch weights"), batchTable(view, data)],
  );
  return { element, view };
}

/** What `misstep test` found, each cause once. */
function findingsPage(report) {
  const cards = report.additions.findings.map((finding) => {
    const runs = report.runs.filter((run) => finding.cases.includes(run.name));
    const told = runs.find((run) => run.replay === finding.replay) ?? runs[0];
    const others = runs.length > 1 && `, and ${whole(runs.length - 1)} more of ${counted(report.runs.length, "case")}`;
    const seen = el("p", el("span.note", "Seen in "), el("a", { href: `#run-${told.id}` }, told.name), others);
    return findingCard(told, finding, null, seen, commandBox(finding.replay));
  });
  const { trainer = {}, not_tested: notTested = [] } = report.additions;
  const policy = Object.keys(trainer).length > 0 &&
    [el("h3", "Inferred policy"), el("pre.output", `"trainer": ${JSON.stringify(trainer, null, 2)}`)];
  const gaps = notTested.length > 0 && [el("h3", "Not tested"), el("ul", notTested.map((what) => el("li", prose(what))))];
  return { element: el("article", el("h2", "Findings"), cards.length > 0 ? cards : el("p", "None."), gaps, policy) };
}
