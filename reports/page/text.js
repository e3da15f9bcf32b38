// Elements and words. Nothing here or elsewhere on the page parses a string as markup, so users' text stays text.

/** An element, as in `el("p.note", {title: "..."}, "text", child)`. Lists are flattened, and gaps passed over. */
function el(selector, ...contents) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const content of contents.flat(3)) {
    if (content === null || content === undefined || content === false || content === "") continue;
    if (content.constructor !== Object) {
      element.append(content);
      continue;
    }
    for (const [key, value] of Object.entries(content)) {
      if (typeof value === "function") element.addEventListener(key, value);
      else element.setAttribute(key, value);
    }
  }
  return element;
}

function embedded(id) {
  return JSON.parse(document.getElementById(id).textContent);
}

function whole(count) {
  return count.toLocaleString("en-US");
}

function counted(count, singular, plural = singular + "s") {
  return `${whole(count)} ${count === 1 ? singular : plural}`;
}

function numberText(value, digits = 4) {
  if (value === null) return "unknown";
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "NaN" : value > 0 ? "inf" : "-inf";
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e7) return String(value);
  const rounded = Number(value.toPrecision(digits));
  return size >= 1e6 || size < 1e-3 ? rounded.toExponential().replace("e+", "e") : String(rounded);
}

function bytesText(bytes) {
  const step = Math.min(4, Math.floor(Math.log2(Math.max(bytes, 1)) / 10));
  return `${numberText(bytes / 1024 ** step, 3)} ${["B", "KiB", "MiB", "GiB", "TiB"][step]}`;
}

function spaced(name) {
  return name.replaceAll("_", " ");
}

function placeText({ rank, window, batch }) {
  const parts = Object.entries({ rank, window, batch }).filter(([, value]) => value !== null && value !== undefined);
  return parts.map((part) => part.join(" ")).join(", ");
}

/** Messages set code between backticks. */
function prose(text) {
  return text.split(/`([^`]+)`/).map((part, index) => (index % 2 === 1 ? el("code", part) : part));
}

/** The word carries the status. Its colour only supports it. */
function badge(word) {
  return el(`span.badge.${word}`, spaced(word));
}

/** The first row holds the headings, and each row's first cell names it. */
function table(rows, cell = (text) => el("td", text)) {
  const head = el("tr", rows[0].map((text) => el("th", { scope: "col" }, text)));
  const body = rows.slice(1).map((row, r) =>
    el("tr", el("th", { scope: "row" }, row[0]), row.slice(1).map((text, c) => cell(text, r, c, row))),
  );
  return el("div.scrolls", el("table", el("thead", head), el("tbody", body)));
}

function commandBox(command) {
  // A line must not break at an option's hyphens.
  const code = el("code", command.split(/( +)/).map((part, index) => (index % 2 === 0 ? el("span.word", part) : part)));
  const copy = async (event) => {
    const button = event.currentTarget;
    getSelection().selectAllChildren(code);
    // A page that is served without TLS has no clipboard.
    const done = await navigator.clipboard?.writeText(command).then(() => true, () => false);
    button.textContent = done ? "Copied" : "Selected";
    setTimeout(() => (button.textContent = "Copy"), 1500);
  };
  return el("div.command", code, el("button", { click: copy }, "Copy"));
}
