"use strict";
// Every node is built here, and strings only ever become text nodes, so no name can turn into markup.

const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.flat().filter((child) => child !== null));
  return node;
}
const html = (tag, classes, ...children) => fill(document.createElement(tag), { class: classes }, children);
const svg = (tag, attributes, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const headings = (...names) => html("tr", "", names.map((name) => html("th", "", name)));
const row = (...cells) => html("tr", "", cells.map((cell) => html("td", "", cell)));

function meter(share, hue = "main") {
  const bar = html("i", "");
  bar.style.width = `${100 * Math.min(share ?? 0, 1)}%`;
  return html("span", `meter ${hue}`, bar);
}

const UNKNOWN = "–";
const digits = (value, places) =>
  value.toLocaleString("en", { minimumFractionDigits: places, maximumFractionDigits: places });
const count = (value) => (value === null ? UNKNOWN : digits(value, 0));
const rate = (value) => (value === null ? UNKNOWN : digits(value, value < 100 ? 1 : 0));
const percent = (share, places = 1) => (share === null ? UNKNOWN : `${digits(100 * share, places)}%`);

function duration(ms) {
  if (ms === null) return UNKNOWN;
  const [value, unit] = ms < 999.5 ? [ms, "ms"] : [ms / 1000, "s"];
  return `${Number(value.toPrecision(value < 10 ? 2 : 3))} ${unit}`;
}
