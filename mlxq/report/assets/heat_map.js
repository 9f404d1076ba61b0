// The heat map: a cell for each layer, with its bits. It is HTML, so that its rows wrap on a phone.
"use strict";

const NARROWEST_CELL = 14; // pixels, with the gap

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// The theme's colour at `place`, from 0 to 1, and the colour of text that can be read on it.
function heatAt(place) {
  const stops = colour("heat").split(" ").map((stop) => stop.match(/\w\w/g).map((hex) => parseInt(hex, 16)));
  const along = place * (stops.length - 1);
  const first = Math.min(Math.floor(along), stops.length - 2);
  const [red, green, blue] = stops[first].map((low, n) => low + (stops[first + 1][n] - low) * (along - first));
  const isLight = 0.3 * red + 0.59 * green + 0.11 * blue > 140;
  return { backgroundColor: `rgb(${red}, ${green}, ${blue})`, color: isLight ? "#1c2128" : "#ffffff" };
}

function drawHeatMap(map, kinds, field) {
  const numbers = kinds.filter(inBlocks).flatMap((kind) => kind.layers.map((layer) => layer.block));
  const blocks = [...new Set(numbers)].sort((a, b) => a - b);
  const [low, high] = positiveRange(kinds, field);
  const cell = (layer) => {
    if (!layer) return element("i", {});
    const value = layer[field];
    const title = value === null ? layer.name : `${layer.name}\n${figure(value, field)}`;
    const button = element("button", { type: "button", title, ariaLabel: title }, layer.bits ?? "f");
    button.dataset.layer = layer.name;
    if (value !== null) Object.assign(button.style, heatAt(Math.log(Math.max(value, low) / low) / (Math.log(high / low) || 1)));
    return button;
  };
  const row = (label, className, cells) => [element("span", {}, label), element("div", { className }, ...cells)];
  const rows = kinds.flatMap((kind, place) => {
    const byBlock = new Map(kind.layers.map((layer) => [layer.block, layer]));
    const cells = inBlocks(kind) ? blocks.map((block) => cell(byBlock.get(block))) : kind.layers.map(cell);
    const heading = kind.role === kinds[place - 1]?.role ? [] : [element("h3", {}, kind.role)];
    return [...heading, ...row(kind.label, inBlocks(kind) ? "cells" : "cells whole", cells)];
  });
  const ticks = blocks.map((block, place) => element("i", {}, place % 4 ? "" : block));
  const range = element("i", { style: `background: linear-gradient(to right, ${colour("heat").split(" ")})` });
  const scale = element("p", { className: "scale quiet" }, figure(low, field), range, figure(high, field));
  map.replaceChildren(...rows, ...(blocks.length ? row("block", "cells ticks", ticks) : []), scale);
  wrapHeatMap(map);
}

// Sets as many blocks to a line as fit, in lines of like length.
function wrapHeatMap(map) {
  const ticks = map.querySelector(".ticks");
  if (!ticks) return;
  const count = ticks.children.length;
  const lines = Math.ceil(count / Math.max(1, Math.floor((ticks.clientWidth + 1) / NARROWEST_CELL)));
  map.style.setProperty("--columns", Math.ceil(count / lines));
}
