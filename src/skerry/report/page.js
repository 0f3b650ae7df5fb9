"use strict";
const COLOURS = ["#3b82f6", "#f59e0b", "#10b981", "#ef4444", "#8b5cf6", "#06b6d4", "#ec4899", "#94a3b8",
  "#84cc16", "#b45309", "#1e40af", "#fda4af", "#0f766e"];
const MARKS = {
  joined: ["triangle-right", "#10b981"], left: ["triangle-left", "#f59e0b"], healed: ["diamond", "#8b5cf6"],
  "left out": ["circle-x-open", "#ef4444"], failed: ["x", "#ef4444"], checkpoint: ["square", "#94a3b8"],
  "rolled back": ["arrow-bar-left", "#ef4444"],
};
const byId = (id) => document.getElementById(id);
const colour = (index) => COLOURS[index % COLOURS.length];
// Plotly reads a few HTML tags in names and labels.
const plain = (text) => String(text).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");

function unpack(id) {
  const bytes = Uint8Array.from(atob(byId(id).textContent), (c) => c.charCodeAt(0));
  return new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).text();
}

const differs = ([, ...values]) => new Set(values).size > 1;

// A moving average, corrected for starting from nothing.
function smoothed(values, keep) {
  let sum = 0, weight = 0;
  return values.map((value) => {
    if (value === null) return null;
    sum = keep * sum + value;
    weight = keep * weight + 1;
    return sum / weight;
  });
}

function fillTable(id, head, rows) {
  const table = byId(id);
  table.replaceChildren();
  [head, ...rows].forEach((cells, number) => {
    const row = table.insertRow();
    if (number && ["config", "environment"].includes(id) && differs(cells)) row.className = "differs";
    for (const cell of cells) row.appendChild(document.createElement(number ? "td" : "th")).textContent = cell ?? "";
  });
}

function flatten(value, prefix = "") {
  if (value === null || typeof value !== "object") return [[prefix, String(value)]];
  if (Array.isArray(value)) return [[prefix, JSON.stringify(value)]];
  return Object.entries(value).flatMap(([key, inner]) => flatten(inner, prefix ? `${prefix}.${key}` : key));
}

function plot(title, traces, { x = "step", y = {}, wide = false, layout = {}, frames } = {}) {
  if (!traces.some((trace) => trace.x.length)) return;
  let area = byId(title);
  if (!area) {
    const card = byId("plots").appendChild(document.createElement("section"));
    card.className = wide ? "card wide" : "card";
    card.appendChild(document.createElement("h2")).textContent = title;
    area = card.appendChild(document.createElement("div"));
    area.id = title;
  }
  const css = (name) => getComputedStyle(document.body).getPropertyValue(name);
  const axis = { gridcolor: css("--line"), zerolinecolor: css("--line"), automargin: true };
  return Plotly.react(area, {
    data: traces,
    frames,
    config: { responsive: true, displaylogo: false },
    layout: {
      height: wide ? 300 : 240, margin: { l: 10, r: 10, t: 26, b: 10 }, uirevision: x,
      paper_bgcolor: css("--card"), plot_bgcolor: css("--card"), font: { color: css("--faint") },
      legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom", traceorder: "normal" },
      ...layout,
      xaxis: { ...axis, title: { text: x, standoff: 6 }, ...layout.xaxis }, yaxis: { ...axis, ...y },
    },
  });
}

function line(run, index, x, y, more = {}) {
  return { x, y, name: plain(run.label), mode: x.length > 1 ? "lines" : "markers", line: { color: colour(index), width: 1.5 },
    marker: { color: colour(index) }, legendgroup: String(index), ...more };
}

function timeline(runs) {
  const traces = [], marks = {};
  const mark = (kind, run, time, text) => {
    marks[kind] ??= { x: [], y: [], hovertext: [], name: kind, mode: "markers", hoverinfo: "text+x",
      marker: { symbol: MARKS[kind][0], color: MARKS[kind][1], size: kind === "checkpoint" ? 8 : 13 } };
    marks[kind].x.push(time); marks[kind].y.push(plain(run)); marks[kind].hovertext.push(plain(text));
  };
  const seen = new Set();
  runs.forEach((run, index) => {
    const band = (spans, more) => {
      const x = spans.flatMap(([from, to]) => [from - run.origin, to - run.origin, null]);
      traces.push(line(run, index, x, x.map(() => plain(run.label)), { showlegend: false, hoverinfo: "x+name", ...more }));
    };
    band(run.stretches.map(([, end, , ready]) => [ready ?? end, end]),
      { name: "training", opacity: 0.35, line: { color: colour(index), width: 20 } });
    band([...run.stretches.map(([start, end, , ready]) => [start, ready ?? end]), ...run.round.map((e) => [e.time - e.blocked_s, e.time])],
      { name: "starting or waiting", legendgroup: "waiting", showlegend: index === 0, line: { color: "#64748b", width: 6 } });
    run.stretches.forEach(([, end, how], number) => {
      const running = how === null && number === run.stretches.length - 1;
      if (how !== "ended" && !running) mark("failed", run.label, end - run.origin, how ?? "ended without a word");
    });
    for (const event of run.checkpoint) {
      mark(event.error ? "failed" : "checkpoint", run.label, event.time - run.origin, event.error ?? `step ${event.step}`);
    }
    for (const event of run.member) {
      const label = runs.find((other) => other.island === event.island && other.origin === run.origin)?.label ?? event.island;
      const key = JSON.stringify([run.origin, label, event.change, event.step]);
      if (!seen.has(key) && MARKS[event.change]) mark(event.change, label, event.time - run.origin, `${event.change} at step ${event.step}`);
      seen.add(key);
    }
  });
  const all = [...traces, ...Object.values(marks)];
  const height = 110 + 36 * new Set(all.flatMap((trace) => trace.y)).size;
  return plot("Islands", all, { x: "seconds", y: { type: "category", autorange: "reversed" }, wide: true, layout: { height, showlegend: true } });
}

function animation(frames) {
  const spans = frames.flatMap((frame) => frame.spans), names = [...new Set(spans.map((span) => span[1]))];
  const bars = (frame) => names.map((name, index) => {
    const own = frame.spans.filter((span) => span[1] === name);
    return { type: "bar", orientation: "h", name, marker: { color: colour(index) },
      y: own.map((span) => plain(span[0])), base: own.map((span) => span[2]), x: own.map((span) => span[3]) };
  });
  const go = (target, duration) => [target, { mode: "immediate", fromcurrent: true, frame: { duration }, transition: { duration: 0 } }];
  const tracks = [...new Set(spans.map((span) => plain(span[0])))].sort();
  return plot("Rounds, frame by frame", bars(frames[0]), {
    x: "seconds into the round", wide: true,
    y: { type: "category", categoryarray: tracks, range: [tracks.length - 0.5, -0.5] },
    frames: frames.map((frame) => ({ name: String(frame.round), data: bars(frame) })),
    layout: {
      barmode: "overlay", height: 220 + 30 * tracks.length,
      xaxis: { range: [0, spans.reduce((most, span) => Math.max(most, span[2] + span[3]), 0)] },
      sliders: [{ pad: { t: 45 }, currentvalue: { prefix: "round " },
        steps: frames.map((frame) => ({ label: String(frame.round), method: "animate", args: go([String(frame.round)], 0) })) }],
      updatemenus: [{ type: "buttons", x: 0, y: 0, pad: { t: 70, r: 10 }, yanchor: "top", buttons: [{ label: "Play", method: "animate", args: go(null, 500) }] }],
    },
  });
}

async function draw({ title, runs, frames }) {
  document.title = byId("title").textContent = `Skerry: ${title}`;
  const columns = [...new Set(runs.flatMap((run) => Object.keys(run.facts)))];
  fillTable("facts", ["", ...columns], runs.map((run) => [run.label, ...columns.map((name) => run.facts[name])]));
  for (const id of ["config", "environment"]) {
    const values = runs.map((run) => new Map(flatten(run[id])));
    const keys = [...new Set(values.flatMap((own) => [...own.keys()]))];
    const rows = keys.map((key) => [key, ...values.map((own) => own.get(key))]);
    const brief = id === "config" && runs.length > 1 && !byId("alike").checked;
    fillTable(id, ["", ...runs.map((run) => run.label)], brief ? rows.filter(differs) : rows);
  }
  byId("compared").hidden = runs.length < 2;
  const warnings = runs.flatMap((run) => run.warning.map((e) => ({ ...e, label: run.label }))).sort((a, b) => b.time - a.time);
  fillTable("warnings", ["", "step", ""], warnings.map((e) => [e.label, e.step, e.message]));
  byId("warned").hidden = !warnings.length;

  const samples = runs.flatMap((run) => run.sample.flatMap((e) => e.samples.map((own) => [run.label, e.step, own.prompt, own.text + (own.stopped ? "" : " …")])));
  fillTable("samples", ["", "step", "prompt", "sample"], samples.sort((a, b) => a[2].localeCompare(b[2]) || a[1] - b[1]));
  byId("sampled").hidden = !samples.length;
  const answers = runs.flatMap((run) => run.answers.flatMap((e) => ["best", "worst"].map((kind) => {
    const { prompt, text, reward, notes } = e[kind];
    return [run.label, e.step, `${kind}: ${Number(reward.toPrecision(4))}`, prompt, text, flatten(notes).map((note) => note.join(": ")).join("\n")];
  })));
  fillTable("answers", ["", "step", "reward", "prompt", "answer", ""], answers.sort((a, b) => b[1] - a[1]));
  byId("answered").hidden = !answers.length;
  const byReward = runs.flatMap((run) => {
    const names = [...new Set(run.rewards.flatMap((e) => Object.keys(e.rewards)))];
    return names.length > 1 ? names.map((name) => [runs.length > 1 ? `${run.label}: ${name}` : name, run.rewards, name]) : [];
  });
  const bySource = runs.flatMap((run) => {
    const names = Object.keys(run.eval.at(-1)?.sets ?? {});
    return names.length > 1 ? names.map((name) => [runs.length > 1 ? `${run.label}: ${name}` : name, run.eval, name]) : [];
  });

  const axis = byId("axis").value, fromZero = { y: { rangemode: "tozero" } };
  const series = (name, x = "step", more = {}) =>
    runs.flatMap((run, i) => (run.series[name] ? [line(run, i, run.series[name][x], run.series[name].y, more)] : []));
  const events = (kind, x, y, more) =>
    runs.map((run, i) => line(run, i, run[kind].map((e) => e[x]), run[kind].map((e) => (typeof y === "string" ? e[y] : y(e))), more));
  const faint = { opacity: 0.35, showlegend: false };
  const rounds = { x: "round", ...fromZero };
  const keep = Number(byId("smoothing").value), scale = { type: byId("log").checked ? "log" : "linear" };
  const smooth = (name) => series(name, axis).map((trace) => ({ ...trace, y: smoothed(trace.y, keep) }));
  const main = { x: axis === "time" ? "seconds" : axis, wide: true, layout: { uirevision: axis + scale.type } };
  const validations = (name) =>
    events("eval", "step", name, { mode: "lines+markers" }).filter((trace) => trace.y.some(Number.isFinite));
  const drawn = [
    plot("Loss", [...series("loss_max", axis, { opacity: 0.25, showlegend: false }), ...smooth("loss")], { ...main, y: scale }),
    plot("Reward", smooth("reward"), main),
    timeline(runs),
    plot("Validation loss", validations("val_loss"), { y: scale }),
    plot("Validation reward", validations("reward")),
    plot("Each reward", byReward.map(([label, own, name], i) => line({ label }, i, own.map((e) => e.step), own.map((e) => e.rewards[name])))),
    plot("Tokens in an answer", series("answer_tokens"), fromZero),
    plot("Shares: groups that taught nothing, and answers cut off (faint)", [...series("flat_groups"), ...series("cut_off", "step", faint)],
      { y: { tickformat: ".0%", range: [0, 1] } }),
    plot("Entropy of a token", series("entropy"), fromZero),
    plot("Answers a second", series("answers_per_s"), fromZero),
    plot("Validation loss by source", bySource.map(([label, evals, name], i) =>
      line({ label }, i, evals.map((e) => e.step), evals.map((e) => e.sets?.[name]), { mode: "lines+markers" })), { y: scale }),
    plot("Accuracy on pairs: validation, and training (faint)", [...validations("accuracy"), ...series("accuracy", "step", faint)]),
    plot("Margin", series("margin")),
    plot("Log-probability: chosen, and rejected (faint)", [...series("chosen_log_prob"), ...series("rejected_log_prob", "step", faint)]),
    plot("Tokens a second", series("tokens_per_s"), fromZero),
    plot("MFU", series("mfu"), { y: { tickformat: ".1~%", rangemode: "tozero" } }),
    plot("Time in a step", Object.keys(runs[0].split).map((name, i) => ({
      type: "bar", orientation: "h", name, marker: { color: colour(i) },
      y: runs.map((run) => plain(run.label)), x: runs.map((run) => run.split[name]),
    })), { x: "seconds", y: { type: "category", autorange: "reversed" }, layout: { barmode: "stack" } }),
    plot("Memory in MiB: peak, and host (faint)", [...series("peak_mib"), ...series("host_mib", "step", faint)], fromZero),
    plot("Gradient norm", series("grad_norm"), { y: { type: "log" } }),
    plot("Learning rate", series("lr"), fromZero),
    plot("Seconds blocked", events("round", "round", "blocked_s"), rounds),
    plot("Bytes sent", events("round", "round", "bytes_sent"), rounds),
    plot("Islands merged", events("round", "round", (e) => e.islands?.length), rounds),
    plot("Norm of the mean update", events("round", "round", "update_norm"), rounds),
    plot("Agreement of the updates", events("round", "round", "agreement"), rounds),
  ];
  for (const run of runs) {
    const norms = run.diagnostics.filter((event) => event.layer_grad_norms), { edges, shares = {}, step } = run.histograms;
    drawn.push(plot(`Gradient norm by layer: ${run.label}`, Object.keys(norms[0]?.layer_grad_norms ?? {}).map((name, i) =>
      line({ label: name }, i, norms.map((e) => e.step), norms.map((e) => e.layer_grad_norms[name]))), { y: { type: "log" }, layout: { showlegend: false } }));
    const ticks = edges?.map((_, i) => i).filter((i) => Math.min(i, edges.length - 1 - i) % 16 === 8);
    drawn.push(plot(`Histograms: ${run.label}`, Object.entries(shares).map(([name, y], i) =>
      line({ label: name }, i, y.map((_, bin) => bin - 0.5), y, { hovertext: y.map((_, bin) => `${edges[bin - 1] ?? "-∞"} to ${edges[bin] ?? "∞"}`) })),
    { x: `value, at step ${step}`, layout: { xaxis: { tickvals: ticks, ticktext: ticks?.map((i) => edges[i].toPrecision(2)) } } }));
  }
  if (frames.length) drawn.push(animation(frames));
  await Promise.all(drawn);
  document.body.dataset.drawn = "true";
}

(async () => {
  document.head.appendChild(document.createElement("script")).textContent = await unpack("plotly");
  let data = JSON.parse(await unpack("data"));
  const controls = [...["axis", "smoothing", "log", "alike"].map(byId), matchMedia("(prefers-color-scheme: dark)")];
  for (const control of controls) control.onchange = () => draw(data);
  await draw(data);
  while (document.body.dataset.live === "true") {
    await new Promise((resume) => setTimeout(resume, 3000));
    const answer = await fetch("data.json").catch(() => null);
    if (answer?.ok) await draw((data = await answer.json()));
  }
})();
