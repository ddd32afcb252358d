// The sections of the report.
"use strict";

const [runs, page] = ["runs", "page"].map((id) => JSON.parse(document.getElementById(id).textContent));
for (const run of runs) {
  // A metric may be named "constructor".
  for (const key of ["curves", "scores", "best_scores", "seconds", "settings", "circumstances", "matrices"]) {
    Object.setPrototypeOf(run[key], null);
  }
}
const COLOURS = ["#2166ac", "#e08214", "#1b9e77", "#c51b7d", "#7570b3", "#8c510a", "#666666", "#a6a600"];
const MARKS = {
  restarted: ["triangle-up", "#1d2733"],
  changed: ["star", "#b7791f"],
  skipped: ["x", "#c0392b"],
  "rolled back": ["diamond", "#c0392b"],
};
const REASONS = {
  running: "That was its state when this page was written. It may have ended or been killed since: samerun report writes the page again.",
  killed: "Its process ended without saving. The same command goes on from the last checkpoint.",
  paused: "The same command goes on from here.",
  "stopped early": "A handler or the script ended it.",
};
const MOST_OPEN_CHARTS = 12;
const MOST_OPEN_SCORES = 16;

const colour = (index) => COLOURS[index % COLOURS.length];
const union = (lists) => [...new Set(lists.flat())];
const number = (value) => (typeof value === "number" && !Number.isInteger(value) ? +value.toPrecision(4) : value);
const progress = ({ record }) => `${record.step ?? 0}${record.total_steps ? ` of ${record.total_steps}` : ""}`;

// A column for each run. A row is a name, a function of the run, and perhaps a class.
function table(parent, rows, marksDifferences = false) {
  const filled = rows.map(([name, valueOf, className]) => {
    const values = runs.map((run) => valueOf(run) ?? "");
    return { values: [name, ...values], className: marksDifferences && new Set(values).size > 1 ? "differs" : className };
  });
  const head = runs.length > 1 ? ["", ...runs.map((run) => run.name)] : [];
  const heads = cells(parent, head, filled.filter(({ values }) => values.slice(1).some((value) => value !== "")));
  heads.slice(1).forEach((cell, index) => (cell.style.color = colour(index)));
}

function folded(title) {
  const details = add(main, "details");
  add(details, "summary", title);
  return details;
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
      y: steps.map(() => (kind === "changed" ? 0.97 - 0.05 * index : 0.03 + 0.05 * index)),
      yaxis: "y2",
      name: label(runs.length > 1 ? `${run.name} ${kind}` : kind),
      mode: "markers",
      marker: { symbol: MARKS[kind][0], color: runs.length > 1 ? colour(index) : MARKS[kind][1], size: 10 },
      hovertemplate: "step %{x:d}",
    })),
  );
}

function heading() {
  const { ranking } = page;
  document.title = add(main, "h1", ranking?.title ?? runs.map((run) => run.name).join(", ")).textContent;
  add(main, "p", `Written ${page.written}.`, "note");
  if (!ranking) return;
  cells(main, ranking.rows[0], ranking.rows.slice(1).map((values) => ({ values })));
  for (const [title, text] of ranking.notes) {
    add(main, "h3", title);
    add(main, "pre", text);
  }
  add(main, "h2", "The best trials");
}

function summary() {
  for (const run of runs.filter((run) => runs.length === 1 || run.status !== "finished")) {
    const state = add(main, "p", "", `state ${run.status}`);
    add(state, "strong", `${runs.length > 1 ? `${run.name}: ` : ""}${run.status} at step ${progress(run)}.`);
    state.append(` ${run.record.error ?? run.record.reason ?? REASONS[run.status] ?? ""}`);
  }
  const busy = (run) => run.phases.reduce((total, phase) => total + (run.seconds[phase] ?? 0), 0);
  const duration = (s) => (s < 120 ? `${s.toFixed(1)} s` : s < 7200 ? `${(s / 60).toFixed(1)} min` : `${(s / 3600).toFixed(1)} h`);
  const best = ({ record: { best } }) => best && `${number(best.value)} at step ${best.step} (${best.of})`;
  const facts = [
    ["status", (run) => run.status],
    ["step", progress],
    ["best", best],
    ["fingerprint", (run) => run.record.fingerprint],
    ["time", (run) => duration(busy(run))],
    ["starts", (run) => run.starts.length],
    ["resumes", (run) => run.resumes, runs.some((run) => run.resume_differs) ? "differs" : ""],
    ["processes", (run) => union(run.starts.map(({ layout }) => `${layout.processes} on ${layout.device}`)).join(", ")],
    ["commit", (run) => run.record.git_commit?.replace(/^(\w{10})\w*/, "$1")],
  ];
  const grid = add(main, "div", "", runs.length > 1 ? "" : "grid");
  table(grid, facts);
  const byDepth = (a, b) => a.split("/").length - b.split("/").length;
  const names = union(runs.map((run) => Object.keys({ ...run.best_scores, ...run.scores }))).sort(byDepth);
  scores(grid, names.slice(0, MOST_OPEN_SCORES));
  const rest = names.slice(MOST_OPEN_SCORES);
  if (rest.length) scores(folded(`${rest.length} more metrics`), rest);
}

function scores(parent, names) {
  if (!names.length) return;
  const kinds = [...(runs.some((run) => run.record.best) ? [["best step", "best_scores"]] : []), ["last", "scores"]];
  if (runs.length > 1) {
    add(parent, "h2", "Metrics");
    table(parent, kinds.flatMap(([when, key]) => names.map((name) => [`${when}: ${name}`, (run) => number(run[key][name])])));
    return;
  }
  const rows = names.map((name) => ({ values: [name, ...kinds.map(([, key]) => number(runs[0][key][name]) ?? "")] }));
  cells(parent, ["", ...kinds.map(([when]) => when)], rows);
}

function changes() {
  const rows = runs.flatMap((run) =>
    run.changes.map(([step, ...change]) => ({ values: [...(runs.length > 1 ? [run.name] : []), step, ...change] })),
  );
  if (!rows.length) return;
  add(main, "h2", "Changes during the run");
  cells(main, [...(runs.length > 1 ? ["run"] : []), "after step", "setting", "was", "became"], rows);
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
  const bucket = Math.max(...runs.map((run) => run.bucket));
  const thinned = `Long curves are thinned to the lowest and the highest of every ${bucket} steps. Every step is in metrics.jsonl.`;
  const grid = section("Curves", bucket > 1 && thinned);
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
  if (rest.length) rest.forEach(draw(add(folded(`${rest.length} more`), "div", "", "grid")));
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
  const more = runs.reduce((total, run) => total + run.more_samples, 0);
  const grid = runs.some((run) => run.samples.length) && section("Samples", more && `${more} more are in samples/.`);
  for (const run of runs) {
    for (const { name, step, parts, png, description } of run.samples) {
      const figure = add(grid, "figure");
      add(figure, "figcaption", `${runs.length > 1 ? `${run.name}: ` : ""}${name} at step ${step}`);
      if (png) picture(figure, png, description || name);
      if (description) add(figure, "p", description, "note");
      for (const [title, text] of parts ?? []) {
        if (title) add(figure, "h3", title);
        add(figure, "pre", text || "(empty)");
      }
    }
  }
}

function settings() {
  const rowsOf = (kind) => union(runs.map((run) => Object.keys(run[kind]))).map((key) => [key, (run) => run[kind][key]]);
  const [config, circumstances] = ["settings", "circumstances"].map(rowsOf);
  if (runs.length > 1) {
    add(main, "h2", "Settings that differ");
    const differs = ([key, valueOf]) => key !== "run_dir" && new Set(runs.map(valueOf)).size > 1;
    const differing = [...config, ...circumstances].filter(differs);
    const isDataKnown = runs.every((run) => run.record.data);
    if (differing.length) table(main, differing);
    else add(main, "p", "None that is recorded.");
    if (!isDataKnown) add(main, "p", "Of a script's data only the length is recorded, and of its code only the commit.", "note");
  }
  add(main, "h2", runs.some((run) => run.changes.length) ? "Config at the latest start" : "Config");
  table(main, config, true);
  table(folded("Data, versions and layout"), circumstances, true);
}

for (const part of [heading, summary, changes, curves, data, time, matrices, samples, settings]) part();
