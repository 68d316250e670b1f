// Renders the page's text, tables and controls.
const MAX_PHONE_WIDTH = 520;
const MAX_UNSCROLLED_METRICS = 12;

function renderHeader({ selectedNetwork, notice, sizeName }) {
  getElement("notice").textContent = notice;
  getElement("notice").hidden = !notice;
  document.body.classList.toggle("has-no-selection", !selectedNetwork);
  if (!selectedNetwork) return;
  const { row, metrics, formula, retraining } = selectedNetwork;
  getElement("formula").textContent = formula ?? "";
  getElement("formula").hidden = !formula;
  getElement("name").textContent = `Network ${row.id}: ${formatSizes(row, sizeName)}${row.recommended ? " (recommended)" : ""}`;
  const interval = row.holdout_low ? `; 95% CI ${formatNumber(row.holdout_low)} to ${formatNumber(row.holdout_high)}` : "";
  let summary = `${retraining || formatErrors(row).at(-1)} (${run.errorName}${interval})`;
  for (const [index, [label]] of run.metrics.entries()) {
    if (["accuracy", "false-positive rate", "detection rate"].includes(label)) summary += `, ${label} ${metrics[index]}`;
  }
  if (row.holdout_error === null && !retraining) summary += ". No rows were held out, so this is optimistic.";
  getElement("error-summary").textContent = summary;
}

function renderMetrics({ row, metrics, threshold }) {
  const isExtraScore = (name) => name in SIZES || run.settings.objectives.includes(name) || name === "selection_score";
  const scoreNames = Object.keys(row).filter((name) => isExtraScore(name) && name !== "synapses" && !(name in ERRORS));
  const descriptions = { ...ERRORS, ...SIZES, selection_score: { description: "the error by which limits pick, after a penalty for size" } };
  if (run.isRetrained) descriptions.test_error = { description: "cross-validated on the new rows" };
  const scoreRows = ["train_error", "test_error", ...scoreNames].map((name) => [[name, descriptions[name]?.description], formatNumber(row[name])]);
  if (threshold) {
    const [classCode, probability] = threshold;
    scoreRows.push([["threshold", `predicts ${run.classes[classCode]} above this probability`], formatNumber(probability)]);
  }
  fillTable("details", scoreRows);
  const shownExplanations = new Set(); // A metric of each class or target is explained once.
  const metricRows = run.metrics.map(([label, explanation], index) => {
    const note = shownExplanations.has(explanation) ? "" : explanation;
    shownExplanations.add(explanation);
    return [[label, note], metrics[index], ...run.baselines.map((baseline) => baseline.metrics[label]?.[0] ?? "-")];
  });
  const header = ["", "this network", ...run.baselines.map(({ name }) => name)];
  const baselineText = run.baselines.length ? ", with baselines trained on the same rows as the network" : "";
  fillTable("metrics", metricRows, header, `On the ${formatCount(run.rowCounts.holdout)} holdout rows${baselineText}.`);
  const targetErrorNames = Object.keys(row).filter((name) => name.startsWith("test_error_"));
  getElement("target-errors").parentNode.hidden = !targetErrorNames.length;
  fillTable("target-errors", targetErrorNames.map((name) => [name, formatNumber(row[name])]));
}

function renderFeatureEffects({ inputs }) {
  getElement("importance-section").hidden = !inputs.length;
  const header = [
    "input",
    ["permutation importance", "error increase when shuffled"],
    ["partial dependence", "mean prediction, from the input's lowest value to its highest"],
  ];
  const rows = inputs.map(({ name, importance, trend }) => [name, formatNumber(importance), trend]);
  for (const [index, cells] of fillTable("inputs", rows, header, `On the ${run.evaluationRows}.`).entries()) {
    const { curve, isMonotonic } = inputs[index];
    if (!curve.length) continue;
    drawSparkline(cells.at(-1), curve);
    const rangeText = isMonotonic
      ? `from ${formatNumber(curve[0])} to ${formatNumber(curve.at(-1))}`
      : `between ${formatNumber(Math.min(...curve))} and ${formatNumber(Math.max(...curve))}`;
    appendElement(cells.at(-1), "small", {}, rangeText);
  }
}

function renderControls({ selectedNetwork, pickedNetwork, format, sizeName, limit, showDominated, visibleNetworks }) {
  const picker = getElement("picker");
  picker.replaceChildren();
  for (const { row } of visibleNetworks) {
    const label = `${formatSizes(row, sizeName)}, test_error ${formatNumber(row.test_error)}${row.recommended ? " ★" : ""}`;
    appendElement(picker, "option", { value: row.id }, label);
  }
  const id = selectedNetwork?.row.id;
  picker.value = id ?? "";
  getElement("format").value = format;
  getElement("size").value = sizeName;
  const limitInput = getElement("limit");
  // Rewriting an equal value would move the caret while the user types.
  if ((limitInput.value === "" ? Infinity : Number(limitInput.value)) !== limit) limitInput.value = Number.isFinite(limit) ? limit : "";
  getElement("dominated").checked = showDominated;
  const isPickedByLimit = selectedNetwork && selectedNetwork === pickedNetwork && Number.isFinite(limit);
  getElement("pick-hint").textContent = isPickedByLimit ? `${SIZES[sizeName].option} ${Math.floor(limit)} picks this network.` : "";
  const fileName = `network_${id}${run.formats[format]}`;
  const command = run.directory
    ? `${run.executable} export ${run.directory} --id ${id} --format ${format} --out ${fileName}`
    : `run.export("${format}", "${fileName}", id=${id})`;
  getElement("command").textContent = selectedNetwork ? command : "";
  getElement("copy").textContent = "Copy";
}

function renderArchitecture(network) {
  getElement("equations").textContent = network.equations ?? "";
  getElement("equations").parentNode.hidden = !network.equations;
  getElement("wiring").parentNode.hidden = Boolean(network.layers);
  fillTable("layers", network.layers ?? [], ["layer", "output shape", "synapses"]);
  if (network.layers) return;
  drawWiring(network);
  let legendText =
    "Values flow from left to right. Blue weights are positive and red ones negative; the width shows the magnitude. " +
    "A grey line is part of a skip connection. A yellow neuron has a bias. " +
    "A neuron applies its activation to a weighted sum, except ×, which multiplies.";
  if (network.omittedSynapseCount) legendText += ` The ${formatCount(network.omittedSynapseCount)} smallest weights are not drawn.`;
  getElement("wiring-legend").textContent = legendText;
}

function renderPage() {
  const state = readState();
  for (const table of document.querySelectorAll(".stackable")) table.classList.toggle("stacked", innerWidth <= MAX_PHONE_WIDTH);
  renderHeader(state);
  renderControls(state);
  if (!run.isRetrained) {
    drawFront(state);
    drawProgress();
  }
  if (!state.selectedNetwork) return;
  // Sections are shown or hidden before any chart measures its width.
  for (const render of [renderMetrics, renderConfusions, renderFeatureEffects, drawScoreHistogram, drawForecasts, renderArchitecture]) {
    render(state.selectedNetwork);
  }
}

function formatSetting(value) {
  if (Array.isArray(value)) return value.join(", ");
  return typeof value === "object" ? JSON.stringify(value) : `${value}`;
}

function renderFolds() {
  getElement("fold-section").hidden = !run.folds.length;
  const rows = run.folds.map(({ max_synapses, mean, std }) => [max_synapses, formatNumber(mean), formatNumber(std)]);
  const caption = `The whole search, repeated on ${run.settings.folds} folds. Each error (${run.errorName}) is on the fold that was left out.`;
  fillTable("folds", rows, ["max synapses", "mean error", "standard deviation"], caption);
}

// Render the parts of the page that do not depend on its state.
function renderStaticContent() {
  const title = `evowire: ${run.task === "anomaly detection" ? "anomalies in" : `${run.target} from`} ${run.source}`;
  document.title = title;
  getElement("title").textContent = title;
  for (const warning of run.warnings) appendElement(getElement("warnings"), "p", {}, warning);
  getElement("constraints").textContent = run.constraints;
  getElement("constraints").hidden = !run.constraints;
  getElement("convergence").textContent = run.convergence;
  for (const id of ["front-section", "search-details"]) getElement(id).hidden = run.isRetrained;
  getElement("metric-list").classList.toggle("long", run.metrics.length > MAX_UNSCROLLED_METRICS);
  getElement("resume-command").textContent = `${run.executable} resume ${run.directory} --generations ${2 * run.generations}`;
  getElement("resume-command").hidden = !run.directory;
  getElement("command-hint").textContent = run.directory ? "Run it in the directory of this report." : "";
  const seconds = formatNumber(Number(run.seconds.toPrecision(3)));
  getElement("summary").textContent =
    `Task: ${run.task}. ${formatCount(run.evaluations)} networks were evaluated in ${run.generations} generations and ${seconds} s.`;
  const splitSizes = Object.entries(run.rowCounts).map(([split, rowCount]) => `${formatCount(rowCount)} ${split}`);
  getElement("rows").textContent = [`Rows: ${splitSizes.join(", ")}.`, ...run.notes].join(" ");
  const caption = `Ranges, categories and missing values refer to the ${formatCount(run.rowCounts.train)} training rows.`;
  fillTable("columns", run.columns, ["column", "read as", "values"], caption);
  fillTable("settings", Object.entries(run.settings).map(([name, value]) => [name, formatSetting(value)]));
  renderFolds();
  for (const name of Object.keys(run.formats)) appendElement(getElement("format"), "option", {}, name);
  for (const name of sizeNames) appendElement(getElement("size"), "option", { value: name }, SIZES[name].unit);
}

function copyCommand() {
  const command = getElement("command");
  getSelection().selectAllChildren(command); // This allows manual copying if clipboard access is denied.
  navigator.clipboard?.writeText(command.textContent).then(() => (getElement("copy").textContent = "Copied"), () => {});
}

renderStaticContent();
for (const form of document.forms) form.onsubmit = (event) => event.preventDefault();
getElement("picker").onchange = ({ target }) => selectNetwork(target.value);
getElement("format").onchange = ({ target }) => updateState({ format: target.value });
getElement("size").onchange = ({ target }) => updateState({ size: target.value, limit: "", id: "" });
getElement("dominated").onchange = ({ target }) => updateState({ dominated: target.checked ? 1 : "" });
getElement("limit").oninput = ({ target }) => updateState({ limit: target.value, id: "" }, { replacesHistory: true });
getElement("copy").onclick = copyCommand;
window.onhashchange = window.onresize = window.onpageshow = renderPage;
renderPage();
