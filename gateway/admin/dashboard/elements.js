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

// Each cell carries its heading, which a narrow window shows in place of the first row.
function tableRows(names, rows) {
  const cell = (content, column) => fill(html("td", "", content), { "data-label": names[column] }, []);
  const head = html("thead", "", html("tr", "", names.map((name) => html("th", "", name))));
  return [head, html("tbody", "", rows.map((cells) => html("tr", "", cells.map(cell))))];
}

// Makes a part of the page look like `children` by changing only what differs, so scroll and focus stay.
// A part with selected text is left as it is, and marked.
function show(target, ...children) {
  const selection = getSelection();
  const held = !selection.isCollapsed && selection.getRangeAt(0).intersectsNode(target) && target.hasChildNodes();
  target.classList.toggle("held", held);
  if (!held) morphChildren(target, [...fill(new DocumentFragment(), {}, children).childNodes]);
}

function morphChildren(parent, wanted) {
  const present = [...parent.childNodes];
  wanted.forEach((node, index) => (present[index] ? morph(present[index], node) : parent.append(node)));
  for (const extra of present.slice(wanted.length)) extra.remove();
}

function morph(node, wanted) {
  if (node.isEqualNode(wanted)) return;
  if (node.nodeName !== wanted.nodeName || node.nodeType === Node.TEXT_NODE) return node.replaceWith(wanted);
  for (const name of node.getAttributeNames()) if (!wanted.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of wanted.attributes) {
    if (name === "style") node.style.cssText = value; // the content security policy forbids the attribute
    else node.setAttribute(name, value);
  }
  morphChildren(node, [...wanted.childNodes]);
}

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
const sum = (items, amount) => items.reduce((total, item) => total + amount(item), 0);

// Never rounds to all or none.
function percent(share, places = 1) {
  if (share === null) return UNKNOWN;
  const least = 10 ** -places;
  return `${digits(share > 0 && share < 1 ? Math.min(Math.max(100 * share, least), 100 - least) : 100 * share, places)}%`;
}

function age(seconds) {
  return seconds < 120 ? `${Math.round(seconds)} s` : `${count(seconds / 60)} min`;
}

function duration(ms) {
  if (ms === null) return UNKNOWN;
  const [value, unit] = ms < 999.5 ? [ms, "ms"] : [ms / 1000, "s"];
  return `${Number(value.toPrecision(value < 10 ? 2 : 3))} ${unit}`;
}
