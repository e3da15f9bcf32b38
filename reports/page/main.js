// The header, the list of what there is to see, and the address that says which is open.

const STATUSES = ["failed", "error", "inconclusive", "skipped", "passed"];

function hasWarning(run) {
  return run.findings.some((finding) => finding.severity === "warning");
}

/** Everything that can be opened: {id, name, word, note, tags, open()}. */
function itemsOf(report) {
  const grid = report.grid ? [{ id: "grid", name: "All scenarios", open: () => gridPage(report) }] : [];
  const found = report.additions.findings ?? [];
  const findings = { id: "findings", name: "Findings", note: counted(found.length, "cause"), open: () => findingsPage(report) };
  const comparisons = report.comparisons.map((comparison, index) => ({
    id: `comparison-${index}`,
    name: comparison.name || "Comparison",
    word: comparisonVerdict(comparison),
    open: () => comparisonPage(report, comparison),
  }));
  const runs = report.runs.map((run) => {
    const outcome = run.outcome !== "completed" && run.outcome && spaced(run.outcome);
    const notes = new Set([outcome, ...run.findings.map((finding) => finding.property)].filter(Boolean));
    const warned = hasWarning(run);
    const note = [...notes].join(", ");
    const prefix = run.status !== "passed" || run.findings.length === 0 ? "" : warned ? "warns: " : "allowed: ";
    return { id: `run-${run.id}`, name: run.name, word: run.status, warned, note: prefix + note, tags: run.tags, open: () => runPage(report, run) };
  });
  return [...(found.length > 0 || report.additions.measured ? [findings] : []), ...grid, ...comparisons, ...runs];
}

function navigation(items) {
  let chosen = null;
  const search = el("input", { type: "search", placeholder: "Filter by name, tag or property", "aria-label": "Filter" });
  const none = el("p.note", { hidden: "" }, "Nothing matches.");
  const filter = () => {
    const words = search.value.toLowerCase().split(/\s+/);
    for (const item of items) {
      const text = [item.name, item.note, item.tags].join(" ").toLowerCase();
      const ofKind = chosen === null || item.word === chosen || (chosen === "warning" && item.warned);
      item.link.hidden = !ofKind || !words.every((word) => text.includes(word));
    }
    none.hidden = items.some((item) => !item.link.hidden);
    for (const chip of chips) chip.setAttribute("aria-pressed", chip.value === chosen);
  };
  const chips = [...STATUSES, "warning"].flatMap((word) => {
    const count = items.filter((item) => (word === "warning" ? item.warned : item.word === word)).length;
    const click = () => {
      chosen = chosen === word ? null : word;
      filter();
    };
    const text = `${whole(count)} ${word === "warning" ? "with warnings" : word}`;
    return count === 0 ? [] : el("button", { click, value: word, "aria-pressed": false }, text);
  });
  search.addEventListener("input", filter);
  for (const item of items) {
    item.link = el("a", { href: `#${item.id}` }, item.word && badge(item.word),
      el("span.name", item.name, item.note && el("span.note", item.note)));
  }
  const list = el("div.list", items.map((item) => item.link), none);
  return el("nav", items.length > 6 && [search, el("div.chips", chips)], list);
}

/** A command's own part of the report, whatever its shape. */
function valueTree(value) {
  if (value === null || typeof value !== "object") return String(value ?? "none");
  if (Array.isArray(value)) {
    if (value.every((item) => typeof item !== "object")) return value.map(valueTree).join(", ") || "none";
    return el("ul", value.map((item) => el("li", valueTree(item))));
  }
  return el("dl.tree", Object.entries(value).map(([key, item]) => [el("dt", spaced(key)), el("dd", valueTree(item))]));
}

/** Each line starts with its topic and a colon. */
function loopTable(lines) {
  const rows = lines.map((line) => line.match(/^(\w+): (.*)$/s)?.slice(1) ?? ["", line]);
  const cells = rows.map(([topic, text], i) => [el("dt", topic !== rows[i - 1]?.[0] && topic), el("dd", prose(text))]);
  return el("dl.tree.loop", cells);
}

function introduction(report) {
  // The findings, the policy and what was not tested have a page of their own.
  // The loop's lines say all that was measured.
  const { loop, findings, measured, trainer, not_tested: notTested, ...others } = report.additions;
  const panel = (title, open, body) => el("details.panel", open && { open: "" }, el("summary", title), body);
  return [
    loop?.length > 0 && panel("What the loop was measured to do", true, loopTable(loop)),
    report.unfinished.length > 0 &&
      panel(`Interrupted: ${counted(report.unfinished.length, "scenario")} did not finish`, false, valueTree(report.unfinished)),
    Object.entries(others).map(([key, value]) => {
      const title = spaced(key[0].toUpperCase() + key.slice(1));
      return value !== null && panel(title, false, valueTree(value));
    }),
  ];
}

function start() {
  const report = embedded("report");
  const items = itemsOf(report);
  const main = el("main", items.length === 0 && el("p.note", "Nothing ran."));
  const versions = [`misstep ${report.misstep}`, report.torch && `PyTorch ${report.torch}`, `${report.seconds.toFixed(1)} s`];
  const nav = navigation(items);
  document.body.append(
    el("header", el("h1", document.title), el("span.note", versions.filter(Boolean).join(" · "))),
    el("div.introduction", introduction(report)),
    el(items.length > 1 ? "div.columns" : "div.alone", items.length > 1 && nav, main),
  );

  let page = null;
  let current = null;
  const open = () => {
    current?.link.removeAttribute("aria-current");
    current = items.find((item) => `#${item.id}` === location.hash) ?? items[0];
    current.link.setAttribute("aria-current", "page");
    page?.view?.resized.disconnect();
    page = current.open();
    main.replaceChildren(page.element);
    const list = nav.lastChild;
    const offset = current.link.offsetTop - list.scrollTop;
    if (offset < 0 || offset > list.clientHeight - 30) list.scrollTop += offset - list.clientHeight / 2;
  };
  if (items.length === 0) return;
  open();
  addEventListener("hashchange", () => {
    open();
    const { top } = main.getBoundingClientRect();
    if (top < 0 || top > innerHeight / 2) main.scrollIntoView({ block: "start" });
  });
  matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => page.view?.paintAll());
}

start();
