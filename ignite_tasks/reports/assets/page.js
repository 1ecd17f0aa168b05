"use strict";
// Makes the tables sortable and draws the charts. Users' text reaches the DOM only as text nodes.

const COLORS = ["#1f77b4", "#ff7f0e", "#2ca02c", "#d62728", "#9467bd",
  "#8c564b", "#e377c2", "#7f7f7f", "#bcbd22", "#17becf"];
const LINE_STYLES = [["solid", []], ["dashed", [6, 3]], ["dotted", [2, 2]]];
const BAND_ALPHA = "30";
const MAX_TOOLTIP_ROWS = 8;

// Each point of a curve holds the values of xKeys, and then the logged value.
const { xKeys, keys, runs, groups } = JSON.parse(document.getElementById("data").textContent);
const ITERATION_INDEX = xKeys.indexOf("iteration");
const VALUE_INDEX = xKeys.length;
const runCheckboxes = [];
const panels = new Map();

const isChecked = (id) => document.getElementById(id)?.checked ?? false;
const isSelected = (runIndex) => runCheckboxes[runIndex].checked;
const formatNumber = (value) => String(Number.isInteger(value) ? value : Number(value.toPrecision(5)));
const computeMean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;
const getCurve = (runIndex, key) =>
  Object.hasOwn(runs[runIndex].curves, key) ? runs[runIndex].curves[key] : [];

function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function getLineStyle(index) {
  const [name, dash] = LINE_STYLES[Math.floor(index / COLORS.length) % LINE_STYLES.length];
  return { color: COLORS[index % COLORS.length], name, dash };
}

function createSwatch(index) {
  const { color, name } = getLineStyle(index);
  const swatch = createElement("span", { className: "swatch" });
  swatch.style.borderTop = `3px ${name} ${color}`;
  return swatch;
}

function sortTable(table, header) {
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const cell of header.parentElement.cells) cell.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";
  const collator = new Intl.Collator("en", { numeric: true });
  const entries = [...table.tBodies[0].rows].map((row) => {
    const { dataset, textContent: text } = row.cells[header.cellIndex];
    const number = Number(dataset.number);
    // In both directions, numbers come first, then text, then empty cells and NaN.
    const rank = !Number.isNaN(number) ? 0 : text && !("number" in dataset) ? 1 : 2;
    return { row, number, text, rank };
  });
  entries.sort((a, b) =>
    a.rank - b.rank || sign * (a.rank ? collator.compare(a.text, b.text) : a.number - b.number));
  table.tBodies[0].append(...entries.map((entry) => entry.row));
}

function addRunCheckboxes() {
  const table = document.getElementById("runs");
  const createCheckbox = (properties) =>
    createElement("input", { type: "checkbox", checked: true, ...properties });
  const allRuns = createCheckbox({ id: "all-runs", ariaLabel: "Show all runs" });
  table.tHead.rows[0].cells[0].prepend(allRuns, " ");
  [...table.tBodies[0].rows].forEach((row, index) => {
    runCheckboxes.push(createCheckbox());
    const cell = row.cells[0];
    const children = [runCheckboxes[index], createSwatch(index), cell.textContent];
    cell.replaceChildren(createElement("label", {}, ...children));
  });
  allRuns.addEventListener("change", () => {
    for (const checkbox of runCheckboxes) checkbox.checked = allRuns.checked;
  });
}

// Returns what to draw: each selected run, or each group that has a selected run.
function listSeries() {
  const series = isChecked("means") ? groups : runs.map(({ name }, index) => ({ name, runs: [index] }));
  return series
    .map(({ name, runs: indices }, index) => ({ name, index, runIndices: indices.filter(isSelected) }))
    .filter(({ runIndices }) => runIndices.length);
}

// Returns the mean and the sample standard deviation at each iteration, over the runs that logged it.
function computePoints(runIndices, key, xIndex) {
  const pointsByIteration = new Map();
  for (const point of runIndices.flatMap((index) => getCurve(index, key))) {
    const iteration = point[ITERATION_INDEX];
    if (!pointsByIteration.has(iteration)) pointsByIteration.set(iteration, []);
    pointsByIteration.get(iteration).push(point);
  }
  return [...pointsByIteration].sort(([a], [b]) => a - b).map(([, points]) => {
    const values = points.map((point) => point[VALUE_INDEX] ?? NaN);
    const y = computeMean(values);
    const variance = computeMean(values.map((value) => (value - y) ** 2));
    const std = Math.sqrt(variance * values.length / (values.length - 1));
    return { x: computeMean(points.map((point) => point[xIndex])), y, std, runCount: values.length };
  });
}

function buildDatasets(key, xIndex, isLogScale) {
  const maskValue = (value) => (isLogScale && value <= 0 ? NaN : value);
  const series = listSeries();
  return series.flatMap(({ name, index, runIndices }) => {
    const points = computePoints(runIndices, key, xIndex);
    const { color, dash } = getLineStyle(index);
    const data = points.map((point) => ({ ...point, y: maskValue(point.y) }));
    // A point without a finite neighbour has no line segment, so it needs a marker.
    const isIsolated = (i) => !Number.isFinite(data[i - 1]?.y) && !Number.isFinite(data[i + 1]?.y);
    const line = {
      label: name, data, borderColor: color, backgroundColor: color, borderDash: dash,
      borderWidth: series.length > 30 ? 1 : 2, pointHoverRadius: 4,
      pointRadius: data.some((point, i) => isIsolated(i)) ? data.map((point, i) => 3 * isIsolated(i)) : 0,
    };
    if (runIndices.length < 2) return points.length ? [line] : [];
    const buildBandEdge = (sign) => ({
      isBand: true, borderWidth: 0, pointRadius: 0, pointHoverRadius: 0, order: 1,
      data: points.map(({ x, y, std }) => ({ x, y: maskValue(y + sign * std) })),
    });
    return [line, buildBandEdge(-1), { ...buildBandEdge(1), fill: "-1", backgroundColor: color + BAND_ALPHA }];
  });
}

// Selects the point nearest to the pointer, and the nearest other curves' points at the same x.
Chart.Interaction.modes.nearestCurves = (chart, event) => {
  const items = [];
  chart.data.datasets.forEach((dataset, datasetIndex) => {
    if (dataset.isBand) return;
    let nearest = null;
    chart.getDatasetMeta(datasetIndex).data.forEach((element, index) => {
      const xDistance = Math.abs(element.x - event.x);
      if (!element.skip && (!nearest || xDistance < nearest.xDistance)) {
        const distance = Math.hypot(xDistance, element.y - event.y);
        nearest = { element, datasetIndex, index, xDistance, distance };
      }
    });
    if (nearest) items.push(nearest);
  });
  items.sort((a, b) => a.distance - b.distance);
  return items.filter((item) => item.element.x === items[0].element.x).slice(0, MAX_TOOLTIP_ROWS);
};

function formatTooltipRow({ dataset, raw: { y, std, runCount } }) {
  const deviation = runCount > 1 ? ` ± ${formatNumber(std)}` : "";
  const suffix = isChecked("means") ? `${deviation} (n=${runCount})` : "";
  return `${dataset.label}: ${formatNumber(y)}${suffix}`;
}

function drawPanel(panel) {
  const { value: xKey, selectedOptions: [{ text: xTitle }] } = document.getElementById("x-key");
  const isLogScale = isChecked("log-scale");
  panel.chart?.destroy();
  panel.isStale = false;
  panel.chart = new Chart(panel.canvas, {
    type: "line",
    data: { datasets: buildDatasets(panel.key, xKeys.indexOf(xKey), isLogScale) },
    options: {
      animation: false, parsing: false, maintainAspectRatio: false, locale: "en",
      interaction: { mode: "nearestCurves", intersect: false },
      scales: {
        x: {
          type: "linear", title: { display: true, text: xTitle },
          ticks: { maxRotation: 0, precision: xKey === "elapsed_time" ? undefined : 0 },
        },
        y: { type: isLogScale ? "logarithmic" : "linear" },
      },
      plugins: {
        legend: { display: false },
        tooltip: {
          position: "nearest", itemSort: (a, b) => b.raw.y - a.raw.y,
          callbacks: { title: ([item]) => `${xTitle} ${formatNumber(item.raw.x)}`, label: formatTooltipRow },
        },
      },
    },
  });
}

// Only charts near the viewport are drawn, so that a click stays fast with many logged keys.
function drawVisiblePanels() {
  for (const panel of panels.values()) if (panel.isVisible && panel.isStale) drawPanel(panel);
}

function createPanels() {
  const observer = new IntersectionObserver((entries) => {
    for (const entry of entries) panels.get(entry.target).isVisible = entry.isIntersecting;
    drawVisiblePanels();
  }, { rootMargin: "300px" });
  for (const key of keys) {
    const canvas = createElement("canvas", { role: "img", ariaLabel: key });
    const container = createElement("div", { className: "chart" }, canvas);
    const figure = createElement("figure", {}, createElement("figcaption", {}, key), container);
    document.getElementById("charts").append(figure);
    panels.set(figure, { key, canvas, isStale: true, isVisible: false });
    observer.observe(figure);
  }
}

function updatePage() {
  const selectedCount = runCheckboxes.filter((checkbox) => checkbox.checked).length;
  Object.assign(document.getElementById("all-runs"), {
    checked: selectedCount === runs.length,
    indeterminate: selectedCount > 0 && selectedCount < runs.length,
  });
  for (const checkbox of runCheckboxes) {
    checkbox.closest("tr").classList.toggle("unselected", !checkbox.checked);
    checkbox.nextElementSibling.style.visibility = isChecked("means") ? "hidden" : "";
  }
  for (const images of document.querySelectorAll("[data-run]")) images.hidden = !isSelected(images.dataset.run);
  document.getElementById("legend")?.replaceChildren(
    ...listSeries().map(({ name, index }) => createElement("span", {}, createSwatch(index), name)));
  for (const panel of panels.values()) panel.isStale = true;
  drawVisiblePanels();
}

for (const button of document.querySelectorAll("th button")) {
  button.addEventListener("click", () => sortTable(button.closest("table"), button.parentElement));
}
addRunCheckboxes();
createPanels();
document.addEventListener("change", updatePage);
updatePage();
