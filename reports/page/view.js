// The stretch of windows that a set of charts shows. They zoom together, and share one cursor.

const LEFT_MARGIN = 68;
const RIGHT_MARGIN = 10;
const AXIS_HEIGHT = 20;

/** Steps of 1, 2 or 5 times a power of ten, about `count` of them. */
function roundTicks(low, high, count, least = 0) {
  const rough = Math.max((high - low) / count, least);
  const power = 10 ** Math.floor(Math.log10(rough));
  const step = power * [1, 2, 5, 10].find((factor) => factor * power >= rough * 0.999);
  const first = Math.ceil(low / step);
  return Array.from({ length: Math.floor(high / step) - first + 1 }, (_, i) => (first + i) * step);
}

class View {
  /** `describe(x)` gives the lines of the tooltip. */
  constructor(end, describe) {
    Object.assign(this, { end, describe, from: 0, to: end, charts: [], onMove: () => {} });
    this.tip = el("div.tip", { hidden: "" });
    this.range = el("span.range", { "aria-live": "polite" });
    this.resized = new ResizeObserver((changes) => {
      for (const chart of this.charts) if (changes.some((change) => change.target === chart.canvas)) this.paint(chart);
    });
    this.tellRange();
  }

  show(from, to) {
    const span = Math.min(this.end, Math.max(1, Math.round(to - from)));
    this.from = Math.max(0, Math.min(Math.round(from), this.end - span));
    this.to = this.from + span;
    this.tellRange();
    this.paintAll();
    this.onMove();
  }

  showAround(x) {
    this.show(x - 6, x + 6);
  }

  tellRange() {
    this.range.textContent = `windows ${whole(this.from)} to ${whole(this.to - 1)} of ${whole(this.end)}`;
  }

  controls() {
    const button = (text, label, move) => {
      const click = () => this.show(...move(this.from, this.to, this.to - this.from));
      return el("button", { click, "aria-label": label, title: label }, text);
    };
    return el(
      "div.controls",
      button("−", "Zoom out", (from, to, span) => [from - span / 2, to + span / 2]),
      button("+", "Zoom in", (from, to, span) => [from + span / 4, to - span / 4]),
      button("←", "Earlier", (from, to, span) => [from - Math.ceil(span / 2), to - Math.ceil(span / 2)]),
      button("→", "Later", (from, to, span) => [from + Math.ceil(span / 2), to + Math.ceil(span / 2)]),
      button("All", "Show all windows", () => [0, this.end]),
      this.range,
      el("span.hint", "Drag across a chart to zoom."),
      this.tip,
    );
  }

  /** A canvas that `draw(frame)` fills whenever the view, its size or the colours change. */
  chart(label, height, draw, left = LEFT_MARGIN) {
    const canvas = el("canvas", { role: "img", "aria-label": label });
    canvas.style.height = `${height + AXIS_HEIGHT}px`;
    const chart = { canvas, height, draw, left, cursor: el("div.cursor", { hidden: "" }) };
    this.charts.push(chart);
    this.resized.observe(canvas);
    this.listen(chart);
    return el("div.chart", canvas, chart.cursor);
  }

  pixelOf(chart, x, width = chart.canvas.clientWidth) {
    return chart.left + ((x - this.from) / (this.to - this.from)) * (width - chart.left - RIGHT_MARGIN);
  }

  paintAll() {
    for (const chart of this.charts) this.paint(chart);
  }

  paint(chart) {
    const { canvas, height, left } = chart;
    const width = canvas.clientWidth;
    if (width === 0) return;
    canvas.width = width * devicePixelRatio;
    canvas.height = (height + AXIS_HEIGHT) * devicePixelRatio;
    const pen = canvas.getContext("2d");
    const style = getComputedStyle(canvas);
    const colour = (name) => style.getPropertyValue(`--${name}`);
    const pixel = (x) => this.pixelOf(chart, x, width);
    pen.scale(devicePixelRatio, devicePixelRatio);
    pen.font = `11px ${style.fontFamily}`;
    pen.textBaseline = "middle";
    pen.textAlign = "center";
    pen.fillStyle = colour("faint");
    for (const tick of roundTicks(this.from, this.to - 1, (width - left) / 64, 1)) {
      const text = whole(tick);
      pen.fillText(text, Math.min(pixel(tick + 0.5), width - pen.measureText(text).width / 2), height + 12);
    }
    pen.textAlign = "right";
    pen.fillText("window", left - 10, height + 12);
    // The items in view, and `more` on each side.
    const visible = (items, more = 0) =>
      items.slice(Math.max(0, firstFrom(items, this.from) - more), firstFrom(items, this.to + 1e-9) + more);
    chart.draw({ pen, colour, pixel, visible, height, left, right: width - RIGHT_MARGIN });
  }

  listen(chart) {
    const { canvas } = chart;
    let start = null;
    const xOf = (event) => {
      const share = (event.offsetX - chart.left) / (canvas.clientWidth - chart.left - RIGHT_MARGIN);
      return this.from + Math.max(0, Math.min(share, 0.999999)) * (this.to - this.from);
    };
    const leave = () => {
      start = null;
      this.tip.hidden = true;
      for (const other of this.charts) other.cursor.hidden = true;
    };
    canvas.addEventListener("pointerdown", (event) => {
      start = { x: xOf(event), pixel: event.offsetX };
      canvas.setPointerCapture(event.pointerId);
    });
    canvas.addEventListener("pointermove", (event) => this.point(event, xOf(event), start?.x ?? xOf(event)));
    canvas.addEventListener("pointerup", (event) => {
      const dragged = start && Math.abs(event.offsetX - start.pixel) > 4 ? [start.x, xOf(event)] : null;
      leave();
      if (dragged) this.show(Math.floor(Math.min(...dragged)), Math.ceil(Math.max(...dragged)));
    });
    canvas.addEventListener("pointerleave", leave);
    canvas.addEventListener("dblclick", () => this.show(0, this.end));
  }

  point(event, x, since) {
    for (const chart of this.charts) {
      const [low, high] = [Math.min(x, since), Math.max(x, since)].map((edge) => this.pixelOf(chart, edge));
      Object.assign(chart.cursor.style, { left: `${low}px`, width: `${high - low}px` });
      chart.cursor.hidden = false;
    }
    const { tip } = this;
    tip.replaceChildren(...this.describe(x).map((line) => el("div", line)));
    tip.hidden = tip.childElementCount === 0;
    const place = (at, size, room) => Math.max(0, at + 14 + size > room ? at - 14 - size : at + 14);
    tip.style.left = `${place(event.clientX, tip.offsetWidth, document.documentElement.clientWidth)}px`;
    tip.style.top = `${place(event.clientY, tip.offsetHeight, innerHeight)}px`;
  }
}
