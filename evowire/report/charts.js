// Helpers for tables and SVG charts. Values from `run` are always inserted as text, never as markup.
const TEXT_COLOR = "#1d232b";
const getElement = (id) => document.getElementById(id);
const formatNumber = (value) => (Number.isInteger(value) ? `${value}` : `${+value.toPrecision(4)}`);
const formatTick = (value) => `${+value.toPrecision(10)}`;
const formatCount = (value) => value.toLocaleString("en");

function setAttributes(element, attributes) {
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
}

function appendElement(parent, tag, attributes = {}, text = "") {
  const element = document.createElementNS(parent.namespaceURI, tag);
  setAttributes(element, attributes);
  element.textContent = text;
  return parent.appendChild(element);
}

function appendSvg(parent, attributes) {
  const svg = parent.appendChild(document.createElementNS(getElement("front").namespaceURI, "svg"));
  setAttributes(svg, attributes);
  return svg;
}

// Append a row to `table` and return its cell elements. A cell is a text or a [text, note] pair.
function appendRow(table, cellTag, cells) {
  const row = appendElement(table, "tr");
  return cells.map((cell) => {
    const [text, note] = [cell].flat();
    const element = appendElement(row, cellTag, {}, text);
    if (note) appendElement(element, "small", {}, note);
    return element;
  });
}

// Replace the contents of the table `id`, and return the cell elements of `rows`.
function fillTable(id, rows, header, caption) {
  const table = getElement(id);
  table.replaceChildren();
  table.style.setProperty("--value-count", (header?.length ?? 2) - 1);
  if (caption && rows.length) appendElement(table, "caption", {}, caption);
  if (header && rows.length) appendRow(table, "th", header);
  return rows.map((cells) => appendRow(table, "td", cells));
}

// `entries` are [color, text] pairs.
function fillLegend(legend, entries) {
  legend.replaceChildren();
  for (const [color, text] of entries) appendElement(legend, "span", { style: `color:${color}` }, text);
}

// Return a function that maps `values` to pixels. Its `ticks` property lists round tick values.
function createScale(values, startPixel, endPixel, isLogarithmic) {
  const transform = isLogarithmic ? Math.log10 : (value) => value;
  const minValue = Math.min(...values);
  const maxValue = Math.max(...values);
  const margin = 0.05 * (transform(maxValue) - transform(minValue)) || 0.1;
  const domainMin = transform(minValue) - margin;
  const domainMax = transform(maxValue) + margin;
  const domainWidth = domainMax - domainMin;
  const toPixel = (value) => startPixel + ((endPixel - startPixel) * (transform(value) - domainMin)) / domainWidth;
  const ticks = [];
  if (minValue === maxValue) ticks.push(+minValue.toPrecision(4));
  else if (isLogarithmic && domainWidth > 0.8) {
    const mantissas = domainWidth > 3 ? [1] : [1, 2, 5];
    for (let exponent = Math.floor(domainMin); exponent <= domainMax; exponent++) {
      for (const mantissa of mantissas) ticks.push(mantissa * 10 ** exponent);
    }
  } else {
    const minStep = (maxValue - minValue) / 5;
    const magnitude = 10 ** Math.floor(Math.log10(minStep));
    const step = magnitude * [1, 2, 5, 10].find((mantissa) => mantissa * magnitude >= minStep);
    for (let i = Math.floor(minValue / step); i <= maxValue / step + 1; i++) ticks.push(i * step);
  }
  toPixel.ticks = ticks.filter((tick) => transform(tick) >= domainMin && transform(tick) <= domainMax);
  return toPixel;
}

// Return [value, label, anchor] for the first, middle and last of `times`, which are Unix seconds.
function createTimeTicks(times) {
  const hasHours = times.at(-1) - times[0] < 3 * 86_400;
  const formatTime = (time) => new Date(1000 * time).toISOString().slice(hasHours ? 5 : 0, hasHours ? 16 : 10).replace("T", " ");
  const positions = { start: 0, middle: times.length >> 1, end: times.length - 1 };
  return Object.entries(positions).map(([anchor, index]) => [times[index], formatTime(times[index]), anchor]);
}

// Clear `svg`, and draw its grid and labels. `x` and `y` are { values, label, scale }, where scale
// is "linear" (the default), "log" or, for `x`, "time".
function drawAxes(svg, height, { x: xAxis, y: yAxis }) {
  const { width } = svg.getBoundingClientRect();
  svg.replaceChildren();
  setAttributes(svg, { height, viewBox: `0 0 ${width} ${height}` });
  const [right, top, bottom] = [width - 10, 24, height - 40];
  const yScale = createScale(yAxis.values, bottom, top, yAxis.scale === "log");
  const left = 12 + 7 * Math.max(5, ...yScale.ticks.map((tick) => formatTick(tick).length));
  const xScale = createScale(xAxis.values, left, right, xAxis.scale === "log");
  const xTicks = xAxis.scale === "time" ? createTimeTicks(xAxis.values) : xScale.ticks.map((tick) => [tick, formatTick(tick), "middle"]);
  for (const [tick, label, anchor] of xTicks) {
    const x = xScale(tick);
    appendElement(svg, "line", { x1: x, x2: x, y1: top, y2: bottom, stroke: "#e4e7eb" });
    appendElement(svg, "text", { x, y: bottom + 16, "text-anchor": anchor }, label);
  }
  for (const tick of yScale.ticks) {
    const y = yScale(tick);
    appendElement(svg, "line", { x1: left, x2: right, y1: y, y2: y, stroke: "#e4e7eb" });
    appendElement(svg, "text", { x: left - 6, y: y + 4, "text-anchor": "end" }, formatTick(tick));
  }
  appendElement(svg, "text", { x: (left + right) / 2, y: height - 4, "text-anchor": "middle" }, xAxis.label);
  appendElement(svg, "text", { x: 0, y: 12 }, yAxis.label);
  return { svg, xScale, yScale, left, right, top, bottom };
}

// Return SVG path data for a step line through `points`, which are [x, y] pairs in pixels.
function buildStepPath(points) {
  return points.map(([x, y], index) => (index === 0 ? `M${x} ${y}` : `H${x}V${y}`)).join("");
}

function drawSparkline(cell, curve) {
  const svg = appendSvg(cell, { width: 84, height: 24, "aria-hidden": true });
  const minValue = Math.min(...curve);
  const maxValue = Math.max(...curve);
  const points = curve.map((value, index) => {
    const x = 2 + (80 * index) / (curve.length - 1);
    const y = 22 - (20 * (value - minValue)) / (maxValue - minValue || 1);
    return `${x},${y}`;
  });
  appendElement(svg, "polyline", { points: points.join(" "), fill: "none", stroke: "#1a5fb4", "stroke-width": 2 });
}
