// The page's controls: model, theme, measure, choice of layer, and the table's order and filter.
"use strict";

const find = (selector) => document.querySelector(selector);
const findAll = (selector) => [...document.querySelectorAll(selector)];
const models = JSON.parse(find("#data").textContent);
let bytes, kinds, layers, panels, rows; // of the model that is shown
const nameOf = (row) => row.cells[0].textContent;

function drawErrors() {
  const field = find("#measures :checked").value;
  drawHeatMap(find("#heat-map"), kinds, field);
  drawDepth(find("#depth"), kinds, field);
}

function drawPanel(panel) {
  const layer = layers.get(panel.querySelector("select").value);
  drawHistogram(panel.querySelector(".histogram"), layer);
  panel.querySelector("figcaption").textContent =
    `Outliers: ${layer.histogram.outliers.toLocaleString("en")}. ` +
    `Weight error ${figure(layer.weight_error)} ${layer.bits ? `at ${layer.bits} bits in groups` : "as float"}, ` +
    `${figure(layer.one_scale_error)} with one 8-bit scale.`;
}

function drawAll() {
  if (models.length > 1) drawTradeOff(find("#trade-off"), models);
  drawErrors();
  drawBytes(find("#bytes"), kinds, bytes);
  panels.forEach(drawPanel);
}

function showLayer(name) {
  panels[0].querySelector("select").value = name;
  drawPanel(panels[0]);
  find("#weights").scrollIntoView({ behavior: "smooth" });
}

function sortBy(heading) {
  const cell = (row) => row.cells[heading.cellIndex];
  const numeric = "value" in cell(rows[0]).dataset;
  const descending = heading.ariaSort ? heading.ariaSort === "ascending" : numeric;
  const compare = numeric
    ? (a, b) => a.dataset.value - b.dataset.value
    : (a, b) => a.textContent.localeCompare(b.textContent, "en", { numeric: true });
  findAll("#layers th").forEach((other) => other.removeAttribute("aria-sort"));
  heading.ariaSort = descending ? "descending" : "ascending";
  rows.sort((a, b) => (descending ? -1 : 1) * compare(cell(a), cell(b)));
  find("#layers tbody").append(...rows);
}

function showModel(place) {
  findAll("main .js-plotly-plot").forEach((chart) => Plotly.purge(chart));
  find("main").replaceChildren(findAll("template")[place].content.cloneNode(true));
  findAll("[data-model]").forEach((button, own) => (button.ariaCurrent = `${own === place}`));
  ({ bytes, kinds } = models[place]);
  layers = new Map(kinds.flatMap((kind) => kind.layers.map((layer) => [layer.name, layer])));
  panels = findAll("#weights figure");
  rows = findAll("#layers tbody tr");
  panels.forEach((panel, own) => {
    const select = panel.querySelector("select");
    select.append(...rows.map((row) => new Option(nameOf(row), nameOf(row))));
    select.selectedIndex = own;
    select.onchange = () => drawPanel(panel);
  });
  drawAll();
  find("#measures").onchange = drawErrors;
  find("#heat-map").on("plotly_click", (event) => showLayer(event.points[0].customdata));
  findAll("[data-layer]").forEach((button) => (button.onclick = () => showLayer(button.dataset.layer)));
  findAll("#layers th").forEach((heading) => (heading.onclick = () => sortBy(heading)));
  find("#filter").oninput = ({ target }) => {
    rows.forEach((row) => (row.hidden = !nameOf(row).toLowerCase().includes(target.value.toLowerCase())));
  };
}

function setTheme(dark) {
  document.documentElement.dataset.theme = dark ? "dark" : "light";
  if (rows) drawAll();
}

const systemDark = matchMedia("(prefers-color-scheme: dark)");
setTheme(systemDark.matches);
showModel(0);
systemDark.onchange = () => setTheme(systemDark.matches);
find("#theme").onclick = () => setTheme(document.documentElement.dataset.theme !== "dark");
findAll("[data-model]").forEach((button, place) => (button.onclick = () => showModel(place)));
