// The page's charts. Each function draws one into `element`, in the current theme.
"use strict";

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const sum = (layers, field) => layers.reduce((total, layer) => total + (layer[field] ?? 0), 0);
const inBlocks = (kind) => kind.layers[0].block !== null;
// Plotly reads a subset of HTML in its labels, and names come from the checkpoint.
const plain = (text) => text.replace(/[&<>]/g, (mark) => `&#${mark.charCodeAt(0)};`);

function figure(value, field) {
  const short = (number) => Number(number.toPrecision(2));
  return field === "kl" ? `${short(value)}` : `${short(100 * value)}%`;
}

function draw(element, traces, { xaxis, yaxis, ...layout }) {
  const axis = { gridcolor: colour("line"), zeroline: false, automargin: true, fixedrange: true };
  element.style.height = `${layout.height}px`;
  const style = {
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: "system-ui, sans-serif", size: 12, color: colour("quiet") },
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("quiet"), font: { color: colour("text") } },
    margin: { t: 14, r: 8, b: 8, l: 8 },
    showlegend: false,
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ticklabelstandoff: 6, ...yaxis },
  };
  Plotly.react(element, traces, { ...style, ...layout }, { displayModeBar: false, responsive: true });
}

// Round values from `low` to `high`, for a logarithmic scale.
function roundValues(low, high) {
  const steps = high / low > 300 ? [1] : high / low > 6 ? [1, 2, 5] : [1, 1.5, 2, 3, 4, 5, 6, 7, 8, 9];
  const values = [];
  for (let power = Math.floor(Math.log10(low)); power <= Math.log10(high); power++) {
    values.push(...steps.map((step) => step * 10 ** power));
  }
  const inside = values.filter((value) => value >= low && value <= high);
  return inside.length > 1 ? inside : [low, high];
}

function positiveRange(kinds, field) {
  const values = kinds.flatMap((kind) => kind.layers.map((layer) => layer[field])).filter((value) => value > 0);
  return values.length ? [Math.min(...values), Math.max(...values)] : [1e-3, 1];
}

function drawHeatMap(element, kinds, field) {
  const rows = [...kinds].sort((a, b) => inBlocks(a) - inBlocks(b) || a.label.localeCompare(b.label));
  const numbers = new Set(rows.filter(inBlocks).flatMap((kind) => kind.layers.map((layer) => layer.block)));
  const blocks = [...numbers].sort((a, b) => a - b);
  const [low, high] = positiveRange(kinds, field);
  const traces = rows.map((kind, row) => {
    // A layer outside the blocks is one cell as wide as the map.
    const cells = inBlocks(kind) ? blocks.map((n) => kind.layers.find((layer) => layer.block === n)) : kind.layers;
    const measured = (layer) => layer && layer[field] !== null;
    return {
      type: "heatmap",
      x: inBlocks(kind) ? [...blocks, blocks.at(-1) + 1].map((n) => n - 0.5) : [(blocks[0] ?? 0) - 0.5, (blocks.at(-1) ?? 0) + 0.5],
      y: [row - 0.5, row + 0.5],
      z: [cells.map((layer) => (measured(layer) ? Math.log10(Math.max(layer[field], low)) : null))],
      customdata: [cells.map((layer) => layer?.name)],
      text: [cells.map((layer) => (measured(layer) ? `${plain(layer.name)}<br><b>${figure(layer[field], field)}</b>` : ""))],
      hoverinfo: "text",
      hoverongaps: false,
      coloraxis: "coloraxis",
      xgap: 2,
      ygap: 2,
    };
  });
  const ticks = roundValues(low, high);
  draw(element, traces, {
    height: 70 + 27 * Math.max(rows.length, 4),
    xaxis: { title: { text: "block" }, showgrid: false, tickformat: "d", dtick: Math.ceil(blocks.length / 16) },
    yaxis: { tickvals: [...rows.keys()], ticktext: rows.map((kind) => plain(kind.label)), autorange: "reversed", showgrid: false },
    coloraxis: {
      cmin: Math.log10(low),
      cmax: Math.log10(high),
      colorscale: colour("heat").split(" ").map((stop, place, stops) => [place / (stops.length - 1), stop]),
      colorbar: { thickness: 10, outlinewidth: 0, ypad: 2, tickvals: ticks.map(Math.log10), ticktext: ticks.map((tick) => figure(tick, field)) },
    },
  });
}

function drawDepth(element, kinds, field) {
  const lines = kinds.filter(inBlocks).sort((a, b) => a.label.localeCompare(b.label));
  const traces = lines.map((kind) => {
    const layers = [...kind.layers].sort((a, b) => a.block - b.block);
    return {
      name: plain(kind.label),
      x: layers.map((layer) => layer.block),
      y: layers.map((layer) => layer[field] || null),
      text: layers.map((layer) => `${plain(layer.name)}<br><b>${figure(layer[field] ?? 0, field)}</b>`),
      hoverinfo: "text",
      mode: "lines+markers",
      line: { width: 1.5 },
      marker: { size: 4 },
    };
  });
  const ticks = roundValues(...positiveRange(lines, field));
  const depth = Math.max(1, ...traces.map((trace) => trace.x.length));
  draw(element, traces, {
    height: 350,
    colorway: colour("series").split(" "),
    showlegend: true,
    legend: { orientation: "h", y: 1.02, yanchor: "bottom" },
    xaxis: { title: { text: "block" }, showgrid: false, dtick: Math.ceil(depth / 8) },
    yaxis: { type: "log", tickvals: ticks, ticktext: ticks.map((tick) => figure(tick, field)) },
  });
}

function drawBytes(element, kinds, totalBytes) {
  const layers = kinds.flatMap((kind) => kind.layers);
  const rows = kinds.map((kind) => ({ label: plain(kind.label), bytes: sum(kind.layers, "bytes"), kl: sum(kind.layers, "kl") }));
  rows.sort((a, b) => b.bytes - a.bytes);
  rows.push({ label: "norms and the rest", bytes: Math.max(0, totalBytes - sum(layers, "bytes")), kl: null });
  const bars = (name, field, total, tint) => ({
    type: "bar",
    orientation: "h",
    name,
    y: rows.map((row) => row.label),
    x: rows.map((row) => (row[field] === null ? null : row[field] / total)),
    texttemplate: "%{x:.1%}",
    textposition: "outside",
    constraintext: "none",
    cliponaxis: false,
    hoverinfo: "skip",
    marker: { color: colour(tint) },
  });
  const traces = [bars("share of the bytes", "bytes", totalBytes, "accent")];
  if (sum(layers, "kl") > 0) traces.push(bars("share of the KL", "kl", sum(layers, "kl"), "loss"));
  draw(element, traces, {
    height: Math.max(350, 60 + 30 * rows.length),
    margin: { t: 14, r: 44, b: 8, l: 8 },
    showlegend: traces.length > 1,
    legend: { orientation: "h", y: 1.02, yanchor: "bottom" },
    xaxis: { visible: false },
    yaxis: { type: "category", autorange: "reversed", showgrid: false },
  });
}

function drawHistogram(element, layer) {
  const { low, high, counts, extremes } = layer.histogram;
  const width = (high - low) / counts.length || 1;
  const bulk = {
    type: "bar",
    x: counts.map((_, bin) => low + (bin + 0.5) * width),
    y: counts,
    width,
    marker: { color: colour("accent") },
    hovertemplate: "about %{y:,} weights near %{x:.3g}<extra></extra>",
  };
  const outliers = {
    mode: "markers",
    x: extremes,
    y: extremes.map(() => 1),
    marker: { color: colour("loss"), symbol: "diamond", size: 8 },
    hovertemplate: "outlier at %{x}<extra></extra>",
  };
  draw(element, [bulk, outliers], {
    height: 190,
    xaxis: { showgrid: false },
    yaxis: { type: "log", dtick: 2, range: [-0.4, Math.log10(Math.max(10, ...counts)) + 0.3], title: { text: "weights" } },
  });
}

function drawTradeOff(element, models) {
  const points = (name, field, tint, symbol) => {
    const measured = models.filter((model) => model[field] > 0);
    return {
      name,
      mode: "markers",
      x: measured.map((model) => model.bytes),
      y: measured.map((model) => model[field]),
      text: measured.map((model) => `${plain(model.title)}<br><b>KL ${figure(model[field], "kl")}</b>`),
      hoverinfo: "text",
      marker: { color: colour(tint), size: 11, symbol },
    };
  };
  const traces = [points("these models", "kl", "accent", "circle"), points("plain rounding", "plain", "quiet", "x")];
  const values = traces.flatMap((trace) => trace.y);
  if (!values.length) return;
  const ticks = roundValues(Math.min(...values), Math.max(...values));
  draw(element, traces, {
    height: 280,
    showlegend: true,
    legend: { orientation: "h", y: 1.02, yanchor: "bottom" },
    xaxis: { title: { text: "size" }, exponentformat: "SI", ticksuffix: "B" },
    yaxis: { title: { text: "KL" }, type: "log", tickvals: ticks, ticktext: ticks.map((tick) => figure(tick, "kl")) },
  });
}
