// Line plots. A series is {name, items, value}, where each item has an x and value(item) is a number or null.

const PLOT_HEIGHT = 140;
const PLOT_TOP = 16;
// Runs that agree lie on top of each other, so each has its own dashes as well as its own colour.
const DASHES = [[], [6, 4], [2, 3], [10, 3, 2, 3]];
const SERIES_COLOURS = 8;

function seriesKey(index, name) {
  return el("span.key", el(`i.line.series-${index % SERIES_COLOURS}.dash-${index % DASHES.length}`), name);
}

function valueAxis(low, high, leastPositive, { log, fromZero, unit }) {
  if (low > high) [low, high] = [0, 1];
  // One spike would flatten all the rest.
  if (log ? leastPositive < Infinity : low > 0 && high > 200 * low) {
    const base = unit === "power" ? 2 : 10;
    const exponent = (value) => Math.log(value) / Math.log(base);
    const first = Math.floor(exponent(leastPositive) + 1e-9);
    const last = Math.max(first + 1, Math.ceil(exponent(high) - 1e-9));
    const ticks = roundTicks(first, last, 4, 1).map((power) => base ** power);
    return { ticks, share: (value) => (value > 0 ? (exponent(value) - first) / (last - first) : 0) };
  }
  if (fromZero) low = Math.min(low, 0);
  const margin = high - low > 1e-4 * Math.abs(high) ? (high - low) * 0.06 : Math.abs(high) * 0.1 || 1;
  [low, high] = [low === 0 ? 0 : low - margin, high + margin];
  const size = unit === "bytes" ? 1024 ** Math.floor(Math.log2(high) / 10) : 1;
  const ticks = roundTicks(low / size, high / size, 5).map((tick) => Number(tick.toPrecision(12)) * size);
  return { ticks, share: (value) => (value - low) / (high - low) };
}

/** Joins the points. Of those in one column of pixels it keeps the extremes, so that no spike is lost. */
function trace({ pen, pixel }, items, value, y) {
  let column = null;
  let joined = false;
  const flush = () => {
    if (column === null) return;
    if (!joined) pen.moveTo(column.x - 0.5, y(column.first));
    pen.lineTo(column.x, y(column.first));
    if (column.low < column.high) for (const key of ["low", "high", "last"]) pen.lineTo(column.x, y(column[key]));
    joined = true;
    column = null;
  };
  pen.beginPath();
  for (const item of items) {
    const v = value(item);
    const x = pixel(item.x);
    if (!Number.isFinite(v) || (column !== null && x - column.x >= 1)) flush();
    if (!Number.isFinite(v)) {
      joined = false;
      continue;
    }
    column ??= { x, first: v, low: v, high: v };
    column.low = Math.min(column.low, v);
    column.high = Math.max(column.high, v);
    column.last = v;
  }
  flush();
  pen.stroke();
}

function cross(pen, x, y, size) {
  pen.beginPath();
  for (const sign of [-1, 1]) {
    pen.moveTo(x - size, y - sign * size);
    pen.lineTo(x + size, y + sign * size);
  }
  pen.stroke();
}

/** Calls `draw(pixel, item)` for the chosen items, but not twice within `gap` pixels. */
function eachApart({ pixel }, items, gap, chosen, draw) {
  let last = -Infinity;
  for (const item of items) {
    if (!chosen(item) || pixel(item.x) - last < gap) continue;
    last = pixel(item.x);
    draw(last, item);
  }
}

function drawSeries(frame, { items, value, colour, dashes }, index, y) {
  const { pen } = frame;
  const shown = frame.visible(items, 1);
  const sparse = shown.length * 9 < frame.right - frame.left;
  const dense = shown.length > frame.right - frame.left;
  pen.strokeStyle = pen.fillStyle = frame.colour(colour ?? `series-${index % SERIES_COLOURS}`);
  pen.lineWidth = dense ? 1 : 1.6;
  pen.globalAlpha = dense && index > 0 ? 0.6 : 1;
  pen.setLineDash(dashes ?? (dense ? [] : DASHES[index % DASHES.length]));
  trace(frame, shown, value, y);
  pen.setLineDash([]);
  pen.globalAlpha = 1;
  eachApart(frame, sparse && !dashes ? shown : [], 0, (item) => Number.isFinite(value(item)), (x, item) => {
    pen.beginPath();
    pen.arc(x, y(value(item)), index === 0 ? 2.6 : 1.8, 0, 2 * Math.PI);
    pen.fill();
  });
  pen.lineWidth = 1.8;
  const nonFinite = (item) => value(item) !== null && !Number.isFinite(value(item));
  eachApart(frame, shown, 8, nonFinite, (x) => cross(pen, x, 6, 3.5));
}

/** Dashed lines through the chart, at {x, colour}. */
function drawMarks({ pen, pixel, colour, left, right, height }, marks) {
  pen.lineWidth = 1;
  pen.setLineDash([3, 3]);
  for (const mark of marks) {
    const x = Math.round(pixel(mark.x)) + 0.5;
    if (x < left || x > right + 1) continue;
    pen.strokeStyle = colour(mark.colour);
    pen.beginPath();
    pen.moveTo(x, 0);
    pen.lineTo(x, height);
    pen.stroke();
  }
  pen.setLineDash([]);
}

function drawPlot(frame, series, options) {
  const { pen, colour, left, right, height } = frame;
  let [low, high, leastPositive] = [Infinity, -Infinity, Infinity];
  for (const { items, value } of series) {
    for (const item of frame.visible(items)) {
      const v = value(item);
      if (!Number.isFinite(v)) continue;
      low = Math.min(low, v);
      high = Math.max(high, v);
      if (v > 0) leastPositive = Math.min(leastPositive, v);
    }
  }
  const axis = valueAxis(low, high, leastPositive, options);
  const y = (value) => height - 3 - axis.share(value) * (height - 3 - PLOT_TOP);
  for (const tick of axis.ticks) {
    pen.fillStyle = colour("grid");
    pen.fillRect(left, Math.round(y(tick)), right - left, 1);
    pen.fillStyle = colour("faint");
    pen.fillText(options.unit === "bytes" ? bytesText(tick) : numberText(tick, tick < 1e6 ? 5 : 2), left - 10, y(tick));
  }
  drawMarks(frame, options.marks);
  pen.beginPath();
  pen.rect(left, 0, right - left, height + 2);
  pen.clip();
  series.forEach((one, index) => drawSeries(frame, one, index, y));
}

/** Options: `marks`, `note`, `log`, `fromZero`, and the `unit` "bytes" or "power" (of two). */
function plot(view, title, series, options) {
  const has = (test) => series.some(({ items, value }) => items.some((item) => test(value(item))));
  const notes = [options.note, has((v) => v !== null && !Number.isFinite(v)) && "× not finite"].filter(Boolean);
  const body = has((v) => v !== null)
    ? view.chart(title, PLOT_HEIGHT, (frame) => drawPlot(frame, series, options))
    : el("p.note", "Nothing was measured.");
  return el("figure", el("figcaption", title, el("span.note", notes.join("; "))), body);
}

/** The plots that a run and a comparison both have. `runs` holds each run's windows. */
function windowPlots(view, runs, marks) {
  const of = (key) => runs.map((items) => ({ items, value: (window) => window[key] }));
  const scaled = runs.some((windows) => windows.some((window) => window.scale !== 1));
  return [
    plot(view, "Gradient norm", of("norm"), { marks, note: "of applied windows, before clipping" }),
    plot(view, "Loss scale", of("scale"), { marks, log: true, unit: "power", note: !scaled && "no scaler" }),
    plot(view, "Peak memory", of("peak"), { marks, fromZero: true, unit: "bytes", note: "of the largest rank" }),
    plot(view, "Learning rate", of("lr"), { marks, fromZero: true }),
  ];
}
