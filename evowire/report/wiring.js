// The wiring diagram. Its sizes are in pixels.
const CHARACTER_WIDTH = 6.8;
const NEURON_HALF_WIDTH = 17;
const ROW_HEIGHT = 30;

// Edges are horizontal within the width of the node boxes, so that no edge crosses a neuron.
function buildEdgePath([x1, y1], [x2, y2]) {
  const margin = NEURON_HALF_WIDTH + 2;
  const middleX = (x1 + x2) / 2;
  return `M${x1} ${y1}h${margin}C${middleX} ${y1} ${middleX} ${y2} ${x2 - margin} ${y2}H${x2}`;
}

function drawNode(svg, { role, name, hasBias, symbol }, [x, y]) {
  const label = role === "hidden" ? symbol : name;
  const width = role === "hidden" ? 2 * NEURON_HALF_WIDTH : 10 + CHARACTER_WIDTH * label.length;
  const left = x - width * { input: 1, hidden: 0.5, output: 0 }[role];
  const fill = hasBias ? "#ffe9a8" : "#fff";
  const group = appendElement(svg, "g", { class: role });
  appendElement(group, "title", {}, name);
  appendElement(group, "rect", { x: left, y: y - 9, width, height: 18, rx: 5, fill, stroke: "#39424e" });
  appendElement(group, "text", { x: left + width / 2, y: y + 4, "text-anchor": "middle" }, label);
}

function drawWiring(network) {
  const svg = getElement("wiring");
  const nodes = network.nodes.map(([column, y, role, name, hasBias, symbol]) => ({ column, y, role, name, hasBias, symbol }));
  const computeLabelWidth = (role) => {
    const nameLengths = nodes.filter((node) => node.role === role).map((node) => node.name.length);
    return 14 + CHARACTER_WIDTH * Math.max(0, ...nameLengths);
  };
  const leftMargin = computeLabelWidth("input");
  const rightMargin = computeLabelWidth("output");
  const depth = Math.max(1, ...nodes.map((node) => node.column));
  const availableWidth = svg.parentNode.clientWidth - leftMargin - rightMargin;
  const columnWidth = Math.min(Math.max(availableWidth / depth, 84), 260);
  const width = leftMargin + columnWidth * depth + rightMargin;
  const height = ROW_HEIGHT * (Math.max(...nodes.map((node) => node.y)) + 0.6);
  svg.replaceChildren();
  setAttributes(svg, { width, height, viewBox: `0 0 ${width} ${height}` });
  const positions = nodes.map((node) => [leftMargin + node.column * columnWidth, node.y * ROW_HEIGHT]);
  for (const [source, target] of network.passThroughEdges) {
    const pathData = buildEdgePath(positions[source], positions[target]);
    appendElement(svg, "path", { d: pathData, fill: "none", stroke: "#8c96a3", class: "pass-through" });
  }
  // The synapses are sorted by magnitude, so this is the 90th percentile.
  const magnitudes = network.synapses.map(([, , weight]) => Math.abs(weight));
  const referenceMagnitude = magnitudes[Math.floor(0.9 * magnitudes.length)] || 1;
  for (const [source, target, weight] of network.synapses) {
    const path = appendElement(svg, "path", {
      d: buildEdgePath(positions[source], positions[target]),
      fill: "none",
      opacity: 0.75,
      class: "synapse",
      stroke: weight < 0 ? "#c8401e" : "#1f6fd0",
      "stroke-width": 0.7 + 2.8 * Math.min(Math.abs(weight) / referenceMagnitude, 1),
    });
    appendElement(path, "title", {}, `weight ${weight}`);
  }
  for (const [index, node] of nodes.entries()) {
    if (node.role !== "dummy") drawNode(svg, node, positions[index]);
  }
}
