"use strict";

const runs = JSON.parse(document.getElementById("runs").textContent);
for (const run of runs) {
  // A metric may be named "constructor".
  for (const key of ["curves", "scores", "seconds", "settings", "matrices"]) Object.setPrototypeOf(run[key], null);
}
const main = document.querySelector("main");
const COLOURS = ["#2166ac", "#e08214", "#1b9e77", "#c51b7d", "#7570b3", "#8c510a", "#666666", "#a6a600"];
const MARKS = { restarted: ["triangle-up", "#1d2733"], skipped: ["x", "#c0392b"], "rolled back": ["diamond", "#c0392b"] };
const MOST_OPEN_CHARTS = 12;

const colour = (index) => COLOURS[index % COLOURS.length];
const union = (lists) => [...new Set(lists.flat())];
const number = (value) => (typeof value === "number" && !Number.isInteger(value) ? +value.toPrecision(4) : value);
// Plotly reads a few HTML tags in its labels.
const label = (text) => String(text).replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function add(parent, tag, text = "", className = "") {
  return parent.appendChild(Object.assign(document.createElement(tag), { textContent: text, className }));
}

function section(title) {
  add(main, "h2", title);
  return add(main, "div", "", "grid");
}

function table(parent, rows, marksDifferences = false) {
  const element = add(parent, "table");
  if (runs.length > 1) {
    element.className = "even";
    const head = add(add(element, "thead"), "tr");
    add(head, "th");
    runs.forEach((run, index) => (add(head, "th", run.name).style.color = colour(index)));
  }
  const body = add(element, "tbody");
  for (const [name, valueOf, className = ""] of rows) {
    const values = runs.map((run) => valueOf(run) ?? "");
    if (values.every((value) => value === "")) continue;
    const row = add(body, "tr", "", marksDifferences && new Set(values).size > 1 ? "differs" : className);
    add(row, "th", name);
    values.forEach((value) => add(row, "td", String(value)));
  }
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
    margin: { l: 50, r: 10, t: 10, b: 40 },
    hovermode: "x unified",
    hoverlabel: { namelength: -1 },
    showlegend: traces.length > 1,
    legend: { orientation: "h", y: 1, yanchor: "bottom" },
    xaxis: { title: { text: "step", standoff: 4 }, hoverformat: "d", zeroline: false },
    yaxis: { exponentformat: "e", zeroline: false, hoverformat: ".6g" },
  };
  const options = { responsive: true, displaylogo: false, modeBarButtons: [["zoom2d", "resetScale2d", "toImage"]] };
  waiting.set(area, () => Plotly.newPlot(area, traces, { ...usual, ...layout }, options));
  watcher.observe(area);
  return area;
}

function lines(names) {
  return runs.flatMap((run, index) =>
    names.flatMap((name, place) => {
      const points = run.curves[name];
      if (!points) return [];
      const isBehind = name === "train/loss" && names.some((other) => other !== name && run.curves[other]);
      return {
        ...points,
        name: label([runs.length > 1 && run.name, (names.length > 1 || runs.length === 1) && name].filter(Boolean).join(" ")),
        mode: points.x.length < 60 ? "lines+markers" : "lines",
        line: { color: colour(runs.length > 1 ? index : place), width: isBehind ? 1 : 2 },
        marker: { size: 5 },
        opacity: isBehind && runs.length > 1 ? 0.4 : 1,
      };
    }),
  );
}

function marks() {
  return runs.flatMap((run, index) =>
    Object.entries(run.marks).map(([kind, steps]) => ({
      x: steps,
      y: steps.map(() => 0.03 + 0.05 * index),
      yaxis: "y2",
      name: label(runs.length > 1 ? `${run.name} ${kind}` : kind),
      mode: "markers",
      marker: { symbol: MARKS[kind][0], color: runs.length > 1 ? colour(index) : MARKS[kind][1], size: 10 },
      hovertemplate: "step %{x:d}",
    })),
  );
}

function summary() {
  document.title = add(main, "h1", runs.map((run) => run.name).join(", ")).textContent;
  const grid = add(main, "div", "", runs.length > 1 ? "" : "grid");
  const busy = (run) => run.phases.reduce((total, phase) => total + (run.seconds[phase] ?? 0), 0);
  const duration = (s) => (s < 120 ? `${s.toFixed(1)} s` : s < 7200 ? `${(s / 60).toFixed(1)} min` : `${(s / 3600).toFixed(1)} h`);
  const best = ({ record: { best } }) => best && `${number(best.value)} at step ${best.step} (${best.of})`;
  const facts = [
    ["status", (run) => run.status],
    ["error", (run) => run.record.error],
    ["step", ({ record }) => `${record.step ?? 0}${record.total_steps ? ` of ${record.total_steps}` : ""}`],
    ["best", best],
    ["fingerprint", (run) => run.record.fingerprint],
    ["time", (run) => duration(busy(run))],
    ["starts", (run) => run.starts.length],
    ["resumes", (run) => run.resumes, runs.some((run) => run.resume_differs) ? "differs" : ""],
    ["processes", (run) => union(run.starts.map(({ layout }) => `${layout.processes} on ${layout.device}`)).join(", ")],
    ["commit", (run) => run.record.git_commit?.replace(/^(\w{10})\w*/, "$1")],
  ];
  const byDepth = (a, b) => a.split("/").length - b.split("/").length;
  const names = union(runs.map((run) => Object.keys(run.scores))).sort(byDepth).slice(0, 8);
  const scores = names.map((name) => [`last ${name}`, (run) => number(run.scores[name])]);
  for (const rows of runs.length > 1 ? [[...facts, ...scores]] : [facts, scores]) table(add(grid, "div"), rows);
}

function data() {
  if (!runs.some((run) => run.record.data)) return;
  add(main, "h2", "Data");
  const count = Math.max(...runs.map((run) => run.record.data?.changes.length ?? 0));
  const changes = Array.from({ length: count }, (_, at) => [at ? "" : "changes", (run) => run.record.data?.changes[at], "differs"]);
  table(main, [["training", (run) => run.record.data?.train], ["validation", (run) => run.record.data?.valid], ...changes]);
}

function curves() {
  const all = union(runs.map((run) => Object.keys(run.curves)));
  const losses = all.filter((name) => /^(train\/loss|valid\/(.*\/)?loss)$/.test(name));
  const grid = section("Curves");
  const timeline = { yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true } };
  const area = chart(grid, "Loss", [...lines(losses), ...marks()], timeline, "wide");
  const toggle = add(area.previousSibling, "label", " ");
  const box = Object.assign(add(toggle, "input"), { type: "checkbox" });
  toggle.append(" logarithmic");
  toggle.style.cssText = "font-weight: 400; margin-left: 12px";
  box.onchange = () => Plotly.relayout(area, { "yaxis.type": box.checked ? "log" : "linear" });
  const order = (name) => (name.startsWith("valid/") ? name.split("/").length * 2 - 4 : name === "lr" ? 1 : 1.5);
  const others = all.filter((name) => !losses.includes(name)).sort((a, b) => order(a) - order(b));
  const draw = (parent) => (name) => chart(parent, name === "lr" ? "Learning rate" : name, lines([name]));
  const open = union([others.slice(0, MOST_OPEN_CHARTS), others.filter((name) => name === "lr")]);
  open.forEach(draw(grid));
  const rest = others.filter((name) => !open.includes(name));
  if (rest.length) {
    const details = add(main, "details");
    add(details, "summary", `${rest.length} more`);
    rest.forEach(draw(add(details, "div", "", "grid")));
  }
}

function time() {
  const names = union(runs.map((run) => Object.keys(run.seconds)));
  names.sort((a, b) => (runs[0].seconds[b] ?? 0) - (runs[0].seconds[a] ?? 0));
  const traces = runs.map((run, index) => ({
    type: "bar",
    orientation: "h",
    name: label(run.name),
    y: names.map((name) => label(run.phases.includes(name) ? name : `${name} (within the others)`)),
    x: names.map((name) => run.seconds[name] ?? 0),
    marker: { color: colour(index) },
    hovertemplate: "%{x:.3f} s",
  }));
  const axes = { xaxis: { title: { text: "seconds", standoff: 4 } }, yaxis: { type: "category", autorange: "reversed", automargin: true } };
  if (names.length) chart(section("Where the time went"), "", traces, { ...axes, hovermode: "y unified" }, "wide");
}

function matrices() {
  const found = runs.flatMap((run) => Object.entries(run.matrices).map(([name, cells]) => ({ run, name, cells })));
  const grid = found.length && section("Confusion at the last evaluation");
  for (const { run, name, cells } of found) {
    const targets = Object.entries(run.classes ?? {});
    const own = targets.find(([target]) => targets.length === 1 || name.includes(`/${target}/`))?.[1];
    const classes = (own?.length === cells.length && Array.isArray(own) ? own : [...cells.keys()]).map(label);
    const trace = {
      type: "heatmap",
      z: cells,
      x: classes,
      y: classes,
      colorscale: [[0, "#ffffff"], [1, COLOURS[0]]],
      showscale: false,
      texttemplate: cells.length <= 16 ? "%{z}" : "",
      hovertemplate: "true %{y}, predicted %{x}: %{z}<extra></extra>",
    };
    const axis = (text) => ({ title: { text, standoff: 4 }, type: "category", automargin: true });
    const layout = { xaxis: axis("predicted"), yaxis: { ...axis("true"), autorange: "reversed" }, hovermode: "closest" };
    chart(grid, runs.length > 1 ? `${run.name}: ${name}` : name, [trace], layout, "tall");
  }
}

function samples() {
  const grid = runs.some((run) => run.samples.length) && section("Samples");
  for (const run of runs) {
    for (const { name, step, text, png } of run.samples) {
      const figure = add(grid, "figure");
      add(figure, "figcaption", `${runs.length > 1 ? `${run.name}: ` : ""}${name} at step ${step}`);
      if (png) Object.assign(add(figure, "img"), { src: `data:image/png;base64,${png}`, alt: name });
      else add(figure, "pre", text);
    }
  }
}

function settings() {
  const rows = union(runs.map((run) => Object.keys(run.settings))).map((key) => [key, (run) => run.settings[key]]);
  if (runs.length > 1) {
    add(main, "h2", "Settings that differ");
    const differing = rows.filter(([key, valueOf]) => key !== "run_dir" && new Set(runs.map(valueOf)).size > 1);
    if (differing.length) table(main, differing);
    else add(main, "p", "None.");
  }
  add(main, "h2", "Config");
  table(main, rows, true);
}

for (const part of [summary, curves, data, time, matrices, samples, settings]) part();
