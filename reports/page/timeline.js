// Lanes of cells: a run's windows and each rank's batches, or the windows of several runs.
// A lane is {label, items, kind(item), faulted(item), findings}, and a kind is the name of a colour in style.css.

const LANE_HEIGHT = 34;
const CELL_HEIGHT = 17;
const ORDINARY_KINDS = ["applied", "used"];
// In the order of drawing: where cells share a pixel, the worse one shows.
const KIND_NAMES = {
  applied: "applied",
  used: "in an update",
  unused: "in no update",
  skipped: "skipped",
  split: "split",
  memory: "out of memory",
  bad: "not finite",
};
// So that no kind is told by its colour alone.
const KIND_SIGNS = { skipped: "–", split: "½", memory: "M", bad: "×" };

function batchKind({ state, weight }) {
  if (state === "bad_loss" || state === "bad_gradient") return "bad";
  if (state === "out_of_memory") return "memory";
  return state === "split" ? "split" : weight === 0 ? "unused" : "used";
}

function windowLane(label, windows, showFaults) {
  const faulted = (window) => showFaults && window.batches.some((batch) => batch.faults.length > 0);
  const kind = ({ applied, norm }) => (!applied ? "skipped" : norm === null || Number.isFinite(norm) ? "applied" : "bad");
  return { label, items: windows, kind, faulted, findings: [] };
}

function rankLane(batches, rank) {
  return { label: `rank ${rank}`, items: batches, kind: batchKind, faulted: (b) => b.faults.length > 0, findings: [] };
}

function drawCells(frame, lane, items, top) {
  const { pen, pixel, colour } = frame;
  const byKind = Object.fromEntries(Object.keys(KIND_NAMES).map((kind) => [kind, []]));
  for (const item of items) byKind[lane.kind(item)].push(item);
  const windowWidth = pixel(1) - pixel(0);
  pen.textAlign = "center";
  for (const [kind, cells] of Object.entries(byKind)) {
    const ordinary = ORDINARY_KINDS.includes(kind);
    const [fill, ink] = [colour(kind), colour(ordinary || kind === "unused" ? "text" : "on-signal")];
    let covered = -Infinity;
    for (const item of cells) {
      const width = (item.width ?? 1) * windowWidth;
      const x = pixel(item.x);
      if (x + width / 2 <= covered) continue;
      pen.fillStyle = fill;
      if (width >= 4) {
        pen.fillRect(x - width / 2 + 0.5, top, width - 1, CELL_HEIGHT);
      } else {
        const from = Math.floor(x - width / 2);
        covered = Math.max(Math.ceil(x + width / 2), from + (ordinary ? 1 : 2));
        pen.fillRect(from, top, covered - from, CELL_HEIGHT);
      }
      if (width < 11) continue;
      const number = String(item.batch ?? item.index);
      const sign = item.batch === undefined && width > 60 && !ordinary ? KIND_NAMES[kind] : KIND_SIGNS[kind];
      const texts = item.batch === undefined ? [sign] : [[number, sign].join(" ").trim(), sign];
      const text = texts.find((candidate) => candidate && pen.measureText(candidate).width < width - 5);
      pen.fillStyle = ink;
      if (text) pen.fillText(text, x, top + CELL_HEIGHT / 2 + 0.5);
    }
  }
}

function polygon(pen, x, y, corners) {
  pen.beginPath();
  for (const [dx, dy] of corners) pen.lineTo(x + dx, y + dy);
  pen.fill();
}

function drawLane(frame, lane, laneTop) {
  const { pen, pixel, colour, left, right } = frame;
  const top = laneTop + LANE_HEIGHT - CELL_HEIGHT - 2;
  const items = frame.visible(lane.items);
  let label = lane.label;
  while (label.length > 2 && pen.measureText(label).width > left - 12) label = "…" + label.slice(2);
  pen.textAlign = "right";
  pen.fillStyle = colour("text");
  pen.fillText(label, left - 10, top + CELL_HEIGHT / 2);
  drawCells(frame, lane, items, top);

  const findings = lane.findings.filter(({ x }) => pixel(x) >= left && pixel(x) <= right + 1);
  // A fault and its finding are often at one batch.
  const faultShift = (x) => (findings.some((finding) => Math.abs(pixel(finding.x) - x) < 11) ? -12 : 0);
  pen.fillStyle = colour("fault");
  eachApart(frame, items, 10, lane.faulted, (x) => polygon(pen, x + faultShift(x), top - 2, [[0, 0], [-5, -9], [5, -9]]));
  for (const finding of findings) {
    pen.fillStyle = colour(finding.colour);
    polygon(pen, pixel(finding.x), top - 7, [[0, 6], [-6, 0], [0, -6], [6, 0]]);
  }
}

function timelineLegend(lanes) {
  const kinds = new Set();
  for (const lane of lanes) for (const item of lane.items) kinds.add(lane.kind(item));
  const findings = new Map(lanes.flatMap((lane) => lane.findings.map(({ name, colour }) => [name, colour])));
  return el(
    "div.legend",
    Object.entries(KIND_NAMES).map(
      ([kind, name]) => kinds.has(kind) && el("span.key", el(`i.cell.${kind}`, KIND_SIGNS[kind]), name),
    ),
    lanes.some((lane) => lane.items.some(lane.faulted)) && el("span.key", el("i.triangle"), "fault injected"),
    [...findings].map(([name, colour]) => el("span.key", el(`i.diamond.${colour}`), name)),
  );
}

function timeline(view, lanes, left) {
  const draw = (frame) => lanes.forEach((lane, index) => drawLane(frame, lane, index * LANE_HEIGHT));
  return el("figure.timeline", view.chart("Timeline", lanes.length * LANE_HEIGHT, draw, left), timelineLegend(lanes));
}
