// The page's controls: model, theme, measure, choice of layer, and the table's order and filter.
"use strict";

const find = (selector) => document.querySelector(selector);
const findAll = (selector) => [...document.querySelectorAll(selector)];
const models = JSON.parse(find("#data").textContent);
let head, kinds, layers, panels, rows; // of the model that is shown
const nameOf = (row) => row.querySelector("button").dataset.layer;

function drawErrors() {
  const field = find("#measures :checked").value;
  drawHeatMap(find("#heat-map"), kinds, field);
  drawDepth(find("#depth"), find("#depth-key"), kinds, field);
}

function drawWeights(panel, layer) {
  drawHistogram(panel.querySelector(".histogram"), layer);
  panel.querySelector("figcaption").textContent =
    `Outliers: ${layer.histogram.outliers.toLocaleString("en")}. ` +
    `Weight error ${figure(layer.weight_error)} ${layer.bits ? `at ${layer.bits} bits in groups` : "as float"}, ` +
    `${figure(layer.one_scale_error)} with one 8-bit scale.`;
}

function drawPanel(panel) {
  drawWeights(panel, layers.get(panel.querySelector("select").value));
}

function drawAll() {
  if (find("#trade-off")) drawTradeOff(find("#trade-off"), models);
  drawErrors();
  panels.forEach(drawPanel);
}

function showLayer(name) {
  const layer = layers.get(name);
  const facts = [["Role", layer.role], ...layer.facts];
  find("#layer h2").textContent = name;
  find("#layer dl").replaceChildren(...facts.flatMap(([term, text]) => [element("dt", {}, term), element("dd", {}, text)]));
  find("#layer").showModal();
  drawWeights(find("#layer"), layer);
}

// Takes part of a name, a role, or a rule of `--layer` as the advice writes it.
function filterRows(typed) {
  const glob = typed.toLowerCase().replace(/--layer[ =]|['"]/g, "").trim().replace(/(\.weight)?(=\w*)?$/, "");
  const pattern = new RegExp(glob.replace(/[.+^${}()|[\]\\]/g, "\\$&").replace(/\*+/g, ".*").replaceAll("?", "."), "i");
  const fits = ({ name, role }) => (glob === "head" && name === head) || pattern.test(name) || pattern.test(role);
  rows.forEach((row) => (row.hidden = !fits(layers.get(nameOf(row)))));
  const count = rows.filter((row) => !row.hidden).length;
  find("#found").textContent = count ? `${count} of ${rows.length} layers.` : `No layer matches “${typed.trim()}”.`;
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
  ({ head, kinds } = models[place]);
  layers = new Map(kinds.flatMap((kind) => kind.layers.map((layer) => [layer.name, { ...layer, role: kind.role }])));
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
  findAll("#layers th").forEach((heading) => (heading.onclick = () => sortBy(heading)));
  find("#filter").oninput = ({ target }) => filterRows(target.value);
  filterRows("");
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
find("main").addEventListener("click", ({ target }) => "layer" in target.dataset && showLayer(target.dataset.layer));
find("#layer").addEventListener("click", ({ target }) => target.matches("dialog, #close") && find("#layer").close());
addEventListener("resize", () => wrapHeatMap(find("#heat-map")));
