// The page's charts. Each function draws one into `chart`, in the current theme.
"use strict";

const colour = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`).trim();
const inBlocks = (kind) => kind.layers[0].block !== null;
// Plotly reads a subset of HTML in its labels, and names come from the checkpoint.
const plain = (text) => text.replace(/[&<>]/g, (mark) => `&#${mark.charCodeAt(0)};`);

function figure(value, field) {
  const short = (number) => number.toLocaleString("en", { maximumSignificantDigits: 2 });
  return field === "kl" ? short(value) : `${short(100 * value)}%`;
}

function draw(chart, traces, { xaxis, yaxis, ...layout }) {
  const axis = { gridcolor: colour("line"), zeroline: false, automargin: true, fixedrange: true };
  chart.style.height = `${layout.height}px`;
  const style = {
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font: { family: "system-ui, sans-serif", size: 12, color: colour("quiet") },
    hoverlabel: { bgcolor: colour("card"), bordercolor: colour("quiet"), font: { color: colour("text") } },
    margin: { t: 14, r: 8, b: 8, l: 8 },
    showlegend: false,
    dragmode: false, // or a chart takes the swipe that should scroll the page
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ticklabelstandoff: 6, ...yaxis },
  };
  Plotly.react(chart, traces, { ...style, ...layout }, { displayModeBar: false, responsive: true });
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

function drawDepth(chart, key, kinds, field) {
  const lines = kinds.filter(inBlocks);
  const tints = colour("series").split(" ");
  const style = (place) => ({ color: tints[place % tints.length], dash: place < tints.length ? "solid" : "dot" });
  const traces = lines.map((kind, place) => {
    const layers = [...kind.layers].sort((a, b) => a.block - b.block);
    return {
      x: layers.map((layer) => layer.block),
      y: layers.map((layer) => layer[field] || null),
      text: layers.map((layer) => `${plain(layer.name)}<br><b>${figure(layer[field] ?? 0, field)}</b>`),
      hoverinfo: "text",
      mode: "lines+markers",
      line: { width: 1.5, ...style(place) },
      marker: { size: 4 },
    };
  });
  // Plotly's own legend would squeeze the chart on a phone.
  key.replaceChildren(
    ...lines.map((kind, place) => {
      const { color, dash } = style(place);
      const mark = element("i", { style: `border-top: 3px ${dash === "dot" ? "dotted" : dash} ${color}` });
      return element("li", {}, mark, `${kind.role}: ${kind.label}`);
    }),
  );
  const ticks = roundValues(...positiveRange(lines, field));
  const depth = Math.max(1, ...traces.map((trace) => trace.x.at(-1)));
  draw(chart, traces, {
    height: 320,
    xaxis: { title: { text: "block" }, showgrid: false, dtick: Math.ceil(depth / 8) },
    yaxis: { type: "log", tickvals: ticks, ticktext: ticks.map((tick) => figure(tick, field)) },
  });
}

function drawHistogram(chart, layer) {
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
  draw(chart, [bulk, outliers], {
    height: 190,
    xaxis: { showgrid: false },
    yaxis: { type: "log", dtick: 2, range: [-0.4, Math.log10(Math.max(10, ...counts)) + 0.3], title: { text: "weights" } },
  });
}

function drawTradeOff(chart, models) {
  const measured = models.filter((model) => model.kl !== null);
  const sizes = measured.map((model) => model.bytes).sort((a, b) => a - b);
  const span = sizes.at(-1) - sizes[0];
  const ticks = sizes.filter((size, place) => !place || size - sizes[place - 1] > span / 6);
  const trace = {
    mode: "markers+text",
    x: measured.map((model) => model.bytes),
    y: measured.map((model) => model.kl),
    error_y: { array: measured.map((model) => model.error), color: colour("accent"), thickness: 1.5 },
    text: measured.map((model) => plain(model.title)),
    textposition: measured.map((model) => (model.bytes - sizes[0] > span / 2 ? "top left" : "top right")),
    textfont: { color: colour("text") },
    cliponaxis: false,
    hoverinfo: "skip",
    marker: { color: colour("accent"), size: 10 },
  };
  draw(chart, [trace], {
    height: 280,
    xaxis: {
      title: { text: "size" },
      range: [sizes[0] - span / 8, sizes.at(-1) + span / 8],
      tickvals: ticks,
      ticktext: ticks.map((size) => measured.find((model) => model.bytes === size).size),
    },
    yaxis: { title: { text: "KL" }, rangemode: "tozero" },
  });
}
