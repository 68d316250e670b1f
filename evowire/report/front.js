// The charts of the front and of the search's progress.
const ERRORS = {
  train_error: { color: "#5f6b7a", description: "on the training rows" },
  test_error: { color: "#1a5fb4", description: "the validation error; used for selection, so optimistic" },
  holdout_error: { color: "#a85400", description: "the test error, on rows that the search never used" },
};
const LINE_COLORS = ["#6b4f2a", "#1b7333", "#7a3e9d", "#0b6e78", "#b0264f"];

function formatErrors(row) {
  const names = ["test_error", "holdout_error"].filter((name) => row[name] !== null);
  return names.map((name) => `${name} ${formatNumber(row[name])}`);
}

// Return the synapse count of `row`, followed by its `sizeName` if that is another size.
function formatSizes(row, sizeName) {
  const names = [...new Set(["synapses", sizeName])].filter((name) => name in row);
  return names.map((name) => `${formatCount(row[name])} ${SIZES[name].unit}`).join(", ");
}

function drawFront({ selectedNetwork, visibleNetworks, front, sizeName }) {
  const hasSize = (network) => network && sizeName in network.row;
  const drawnNetworks = visibleNetworks.filter(hasSize);
  const errorNames = Object.keys(ERRORS).filter((name) => recommendedNetwork.row[name] !== null);
  const baselines = run.baselines.filter(({ error }) => error !== null);
  const rows = [...drawnNetworks, recommendedNetwork].filter(hasSize).map(({ row }) => row);
  const networkErrors = errorNames.flatMap((name) => rows.map((row) => row[name]));
  const positiveErrors = [...networkErrors, ...baselines.map(({ error }) => error)].filter((error) => error > 0);
  const minError = Math.min(...positiveErrors, 1e30);
  const getSize = (row) => Math.max(row[sizeName], 1);
  const { svg, xScale, yScale, left, right } = drawAxes(getElement("front"), 340, {
    x: { values: rows.map(getSize), label: SIZES[sizeName].unit, scale: "log" },
    y: { values: positiveErrors.length ? positiveErrors : [1], label: run.errorName, scale: "log" },
  });
  const toPixels = (row, errorName) => [xScale(getSize(row)), yScale(Math.max(row[errorName], minError))];
  const legendEntries = [];
  const points = [];
  const frontNetworks = drawnNetworks.filter((network) => front.includes(network));
  for (const name of errorNames) {
    const { color, description } = ERRORS[name];
    const pathData = buildStepPath(frontNetworks.map(({ row }) => toPixels(row, name)));
    appendElement(svg, "path", { d: pathData, fill: "none", stroke: color });
    legendEntries.push([color, `● ${name}: ${description}`]);
    for (const network of drawnNetworks) {
      const { row } = network;
      const isNonDominated = frontNetworks.includes(network);
      const [x, y] = toPixels(row, name);
      const opacity = isNonDominated ? 1 : 0.3;
      appendElement(svg, "circle", { cx: x, cy: y, r: 3.2, fill: color, opacity, class: `point ${name}`, "data-id": row.id });
      let priority = 0; // This is subtracted from the pointer distance, to break ties.
      if (isNonDominated) priority += 1;
      if (name === "test_error") priority += 1;
      points.push({ x, y, row, priority });
    }
  }
  for (const [index, { name, error }] of baselines.entries()) {
    const y = yScale(Math.max(error, minError));
    const color = LINE_COLORS[index];
    appendElement(svg, "line", { x1: left, x2: right, y1: y, y2: y, stroke: color, "stroke-dasharray": "5 4", class: "baseline" });
    legendEntries.push([color, `╌ ${name}: ${formatNumber(error)} on holdout`]);
  }
  if (hasSize(recommendedNetwork)) {
    const [x, y] = toPixels(recommendedNetwork.row, "test_error");
    const starPath = `M${x} ${y - 9}l5.3 16.3l-13.9 -10.1h17.2l-13.9 10.1z`;
    appendElement(svg, "path", { id: "star", d: starPath, fill: "#f5c211", stroke: TEXT_COLOR });
    legendEntries.push([TEXT_COLOR, "★ recommended: the smallest within tolerance of the best, corrected for selection bias"]);
  }
  if (hasSize(selectedNetwork)) {
    const [x, y] = toPixels(selectedNetwork.row, "test_error");
    appendElement(svg, "circle", { cx: x, cy: y, r: 11, fill: "none", stroke: TEXT_COLOR, "stroke-width": 2 });
    legendEntries.push([TEXT_COLOR, "◯ selected"]);
  }
  fillLegend(getElement("legend"), legendEntries);
  attachPointerHandlers(svg, points, sizeName);
}

// Pointer events go to the nearest of `points`, because a point is too small as a touch target.
function attachPointerHandlers(svg, points, sizeName) {
  const tooltip = getElement("tooltip");
  const findNearestPoint = (event) => {
    const { left, top } = svg.getBoundingClientRect();
    const computeDistance = ({ x, y, priority }) => Math.hypot(x + left - event.clientX, y + top - event.clientY) - priority;
    return points.reduce((nearest, point) => (computeDistance(point) < computeDistance(nearest) ? point : nearest));
  };
  svg.onclick = (event) => selectNetwork(findNearestPoint(event).row.id);
  svg.onpointerleave = () => {
    tooltip.hidden = true;
  };
  svg.onpointermove = (event) => {
    const { x, y, row } = findNearestPoint(event);
    tooltip.textContent = [`${formatSizes(row, sizeName)} (network ${row.id})`, ...formatErrors(row)].join("\n");
    tooltip.hidden = false;
    const maxLeft = svg.getBoundingClientRect().width - tooltip.offsetWidth;
    tooltip.style.left = `${Math.max(Math.min(x + 10, maxLeft), 0)}px`;
    tooltip.style.top = `${y + 12}px`;
  };
}

// Select the network `id`, and remove a limit that it exceeds.
function selectNetwork(id) {
  const { sizeName, limit } = readState();
  updateState(findNetwork(id).row[sizeName] > limit ? { id, limit: "" } : { id });
}

function drawProgress() {
  const allPoints = run.progress.flatMap(([, curve]) => curve);
  const { svg, xScale, yScale } = drawAxes(getElement("history"), 240, {
    x: { values: allPoints.map(([generation]) => generation), label: "generation" },
    y: { values: allPoints.map(([, error]) => error), label: "lowest test_error", scale: "log" },
  });
  const legendEntries = run.progress.map(([maxSynapses, curve], index) => {
    const points = curve.map(([generation, error]) => [xScale(generation), yScale(error)]);
    appendElement(svg, "path", { d: buildStepPath(points), fill: "none", stroke: LINE_COLORS[index], "stroke-width": 2 });
    return [LINE_COLORS[index], `━ up to ${formatCount(maxSynapses)} synapses`];
  });
  fillLegend(getElement("history-legend"), legendEntries);
}
