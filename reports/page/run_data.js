// A run's windows, from the lists that reports/html.cpp writes. Everything is placed on one axis: window n spans n to
// n + 1, and a rank's batches share that span.

function decoded(value) {
  return typeof value === "string" ? { nan: NaN, inf: Infinity, "-inf": -Infinity }[value] : value;
}

function readWindow([index, applied, scale, lr, norm, peak, rows], report, ranks) {
  const window = { index, x: index + 0.5, applied: applied === 1, peak: peak || null, loss: null };
  Object.assign(window, { scale: decoded(scale), lr: decoded(lr), norm: decoded(norm) });
  const counts = [];
  const placed = [];
  for (const [rank] of rows) counts[rank] = (counts[rank] ?? 0) + 1;
  let allUnits = 0;
  window.batches = rows.map(([rank, batch, state, units, weight, loss, faultBits]) => {
    const width = 1 / counts[rank];
    placed[rank] = (placed[rank] ?? 0) + 1;
    const x = index + (placed[rank] - 0.5) * width;
    const item = { rank, batch, units, x, width, window, weight: decoded(weight), loss: decoded(loss) };
    item.state = report.batchStates[state];
    item.faults = faultBits === 0 ? [] : report.faultKinds.filter((_, kind) => (faultBits >> kind) & 1);
    // A standing memory limit is in every batch, and would drown the faults that matter.
    if (faultBits !== 0 && item.state !== "split" && item.state !== "out_of_memory") {
      item.faults = item.faults.filter((kind) => kind !== "memory_limit");
    }
    if (item.loss !== null && units > 0) {
      window.loss += item.loss * units;
      allUnits += units;
    }
    (ranks[rank] ??= []).push(item);
    return item;
  });
  if (allUnits > 0) window.loss /= allUnits;
  return window;
}

function readRun(report, run) {
  const sparse = [];
  const windows = embedded(`windows-${run.id}`).map((row) => readWindow(row, report, sparse));
  const ranks = Array.from(sparse, (batches) => batches ?? []);
  return { windows, ranks, end: windows.length > 0 ? windows.at(-1).index + 1 : 0 };
}

/** The place of the first item at or after `x`, among items in order of their x. */
function firstFrom(items, x) {
  let low = 0;
  let high = items.length;
  while (low < high) {
    const middle = (low + high) >> 1;
    if (items[middle].x < x) low = middle + 1;
    else high = middle;
  }
  return low;
}

function windowAt(windows, x) {
  const window = windows[firstFrom(windows, Math.floor(x))];
  return window?.index === Math.floor(x) ? window : undefined;
}

/** Where a finding is on the axis, or null if it is about the whole run. */
function placeOf(data, { rank, window, batch }) {
  const batches = batch === null ? [] : (data.ranks[rank ?? 0] ?? []);
  const found = batches.find((item) => item.batch === batch);
  // A run may end in a window that holds no batch.
  return found?.x ?? (window === null || data.end === 0 ? null : Math.min(window + 0.5, data.end));
}
