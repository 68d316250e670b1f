// The selected network's predictions: confusions, forecasts against time, and anomaly scores.
function renderConfusions({ confusionMatrix, confusions }) {
  getElement("confusion-section").hidden = !confusionMatrix && !confusions;
  if (confusions) {
    const rows = confusions.map(([actual, predicted, count]) => [run.classes[actual], run.classes[predicted], count]);
    fillTable("confusion", rows, ["actual", "predicted", "rows"], `The most frequent confusions on the ${run.evaluationRows}.`);
  }
  if (!confusionMatrix) return;
  const rows = confusionMatrix.map((counts, classCode) => [run.classes[classCode], ...counts]);
  const caption = `On the ${run.evaluationRows}. Rows are actual classes and columns are predicted classes. Confusions are red.`;
  const maxErrorCount = Math.max(...confusionMatrix.flatMap((counts, classCode) => counts.toSpliced(classCode, 1)));
  for (const [actual, [, ...cells]] of fillTable("confusion", rows, ["", ...run.classes], caption).entries()) {
    for (const [predicted, count] of confusionMatrix[actual].entries()) {
      if (predicted === actual) cells[predicted].className = "diagonal";
      else if (count) {
        cells[predicted].className = "confused";
        cells[predicted].style.background = `hsl(8 90% ${94 - (18 * count) / maxErrorCount}%)`;
      }
    }
  }
}

function drawForecasts({ forecasts }) {
  const container = getElement("forecasts");
  getElement("forecast-section").hidden = !forecasts;
  container.replaceChildren();
  // All figures are added before any is measured, because their number sets the grid's columns.
  const figures = run.forecasts.map(() => appendElement(container, "figure"));
  for (const [index, { name, rows, timeLabel, times, actual, naive }] of run.forecasts.entries()) {
    const figure = figures[index];
    appendElement(figure, "figcaption", { class: "muted" }, `${name}, on the last ${times.length} ${rows}`);
    const curves = [
      ["naive forecast", "#6b7480", naive, { opacity: 0.55 }],
      ["actual", TEXT_COLOR, actual],
      ["this network", "#1a5fb4", forecasts[index], { "stroke-width": 1.8 }],
    ];
    const { svg, xScale, yScale } = drawAxes(appendSvg(figure, { role: "img", "aria-label": "Forecast against time" }), 240, {
      x: { values: times, label: timeLabel, scale: timeLabel === "date" ? "time" : "linear" },
      y: { values: curves.flatMap(([, , values]) => values), label: "" },
    });
    for (const [label, color, values, attributes] of curves) {
      const points = values.map((value, step) => [xScale(times[step]), yScale(value)]).join(" ");
      appendElement(svg, "polyline", { points, fill: "none", stroke: color, "data-label": label, ...attributes });
    }
    fillLegend(appendElement(figure, "div", { class: "legend" }), curves.map(([label, color]) => [color, `━ ${label}`]));
  }
}

function drawScoreHistogram({ histogram, row }) {
  getElement("score-section").hidden = !histogram;
  if (!histogram) return;
  const { edges, curves } = histogram;
  const { svg, xScale, yScale, top, bottom } = drawAxes(getElement("scores"), 240, {
    x: { values: edges, label: "anomaly_score" },
    y: { values: [0, ...curves.flatMap(([, fractions]) => fractions)], label: "fraction of rows" },
  });
  const colors = ["#1a5fb4", "#b0264f"];
  const legendEntries = curves.map(([label, fractions], index) => {
    const points = [[edges[0], 0], ...[...fractions, 0].map((fraction, bin) => [edges[bin], fraction])];
    const pathData = buildStepPath(points.map(([score, fraction]) => [xScale(score), yScale(fraction)]));
    appendElement(svg, "path", { d: pathData, fill: colors[index], opacity: 0.55, "data-label": label });
    return [colors[index], `■ ${label}`];
  });
  const x = xScale(row.threshold);
  appendElement(svg, "line", { x1: x, x2: x, y1: top, y2: bottom, stroke: TEXT_COLOR, "stroke-dasharray": "5 4" });
  fillLegend(getElement("score-legend"), [...legendEntries, [TEXT_COLOR, `╎ is_anomaly above ${formatNumber(row.threshold)}`]]);
}
