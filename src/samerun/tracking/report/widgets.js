// Tables, charts and pictures. Every text goes in as text, never as HTML.
"use strict";

const main = document.querySelector("main");
const IS_TOUCHED = matchMedia("(any-pointer: coarse)").matches;

// Plotly reads a few HTML tags in its labels.
const label = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function section(title, note) {
  add(main, "h2", title);
  if (note) add(main, "p", note, "note");
  return add(main, "div", "", "grid");
}

// A table that is too wide scrolls by itself, and a cell without a space, such as 1e-7, is never broken.
function cells(parent, head, rows) {
  const element = add(add(parent, "div", "", "scrolls"), "table");
  const cell = (row, tag, text) => add(row, tag, String(text), /\s/.test(text) ? "" : "whole");
  const top = head.length && add(add(element, "thead"), "tr");
  const heads = head.map((text) => cell(top, "th", text));
  const body = add(element, "tbody");
  for (const { values, className } of rows) {
    const row = add(body, "tr", "", className ?? "");
    values.forEach((value, at) => cell(row, at ? "td" : "th", value));
  }
  return heads;
}

// A chart is drawn when it comes into view, so that the page opens at once however many it has.
const waiting = new Map();
const watcher = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    if (isIntersecting && waiting.has(target)) {
      setTimeout(waiting.get(target));
      waiting.delete(target);
    }
  }
});

function chart(parent, title, traces, layout = {}, className = "") {
  const figure = add(parent, "figure", "", className);
  add(figure, "figcaption", title);
  const area = add(figure, "div", "", "chart");
  const usual = {
    margin: { l: 50, r: 10, t: IS_TOUCHED ? 30 : 10, b: 40 },
    dragmode: IS_TOUCHED ? false : "zoom", // a swipe scrolls the page, until the zoom button is tapped
    hovermode: "x unified",
    hoverlabel: { namelength: -1 },
    showlegend: traces.length > 1,
    legend: { orientation: "h", y: 1, yanchor: "bottom" },
    xaxis: { title: { text: "step", standoff: 4 }, hoverformat: "d", zeroline: false },
    yaxis: { exponentformat: "e", zeroline: false, hoverformat: ".6g" },
  };
  const options = { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "resetScale2d", "toImage"]] };
  const draw = async () => {
    await Plotly.newPlot(area, traces, { ...usual, ...layout }, options);
    if (traces.every((trace) => !trace.type)) area.on("plotly_relayout", (change) => followZoom(area, change));
  };
  waiting.set(area, draw);
  watcher.observe(area);
  return area;
}

// Fits the y axis to the steps in view, unless the same gesture has set it.
function followZoom(area, change) {
  const changed = (name) => Object.keys(change).some((key) => key.startsWith(name));
  if (IS_TOUCHED && changed("xaxis") && area.layout.dragmode) Plotly.relayout(area, { dragmode: false });
  if (!(changed("xaxis") || changed("yaxis.type")) || changed("yaxis.range") || changed("yaxis.autorange")) return;
  const [first, last] = area.layout.xaxis.range;
  const scaled = area.layout.yaxis.type === "log" ? Math.log10 : Number;
  const shown = area.data
    .filter((trace) => !trace.yaxis && trace.visible !== "legendonly")
    .flatMap(({ x, y }) => y.filter((value, at) => value !== null && x[at] >= first && x[at] <= last))
    .map((value) => scaled(value))
    .filter(Number.isFinite);
  if (area.layout.xaxis.autorange || !shown.length) return Plotly.relayout(area, { "yaxis.autorange": true });
  const [low, high] = [Math.min, Math.max].map((pick) => shown.reduce((a, b) => pick(a, b)));
  const margin = (high - low) / 20 || Math.abs(high) / 20 || 1;
  Plotly.relayout(area, { "yaxis.range": [low - margin, high + margin] });
}

function picture(parent, png, description) {
  const source = { src: `data:image/png;base64,${png}`, alt: description };
  const button = Object.assign(add(parent, "button"), { title: "Enlarge" });
  const small = Object.assign(add(button, "img"), source);
  small.onload = () => parent.classList.toggle("wide", small.naturalWidth > parent.clientWidth); // so that its labels stay legible
  button.onclick = () => {
    const dialog = add(document.body, "dialog");
    const fitting = 0.85 * Math.min(innerWidth / small.naturalWidth, innerHeight / small.naturalHeight);
    Object.assign(add(dialog, "img"), source, { width: Math.max(fitting * small.naturalWidth, 2 * small.width) });
    Object.assign(dialog, { onclick: () => dialog.close(), onclose: () => dialog.remove() }).showModal();
  };
}
