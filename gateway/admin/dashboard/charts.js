// Lines over the last few minutes, shaded by the experiment's arms.

const CHART = { height: 150, left: 44, top: 8, bottom: 18 };
const SMOOTHING_STEPS = 4;
let pointerX = null;

function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 1.2, 1.6, 2, 3, 4, 6, 8, 10].find((step) => step * unit >= value);
}

const scale = (from, to, start, end) => (value) => start + ((value - from) / (to - from)) * (end - start);
const line = (classes, x1, y1, x2, y2) => svg("line", { class: classes, x1, y1, x2, y2 });
const label = (x, y, anchor, text) => svg("text", { x, y, "text-anchor": anchor }, text);

function box(classes, left, top, right, bottom, ...children) {
  const size = { width: Math.max(right - left, 0), height: Math.max(bottom - top, 0) };
  return svg("rect", { class: classes, x: left, y: top, ...size }, children);
}

// Round caps make the zero-length segment show a point that has no neighbour.
function seriesPath(steps, value, x, y) {
  const moves = steps.map((step, index) => {
    if (value(step) === null) return "";
    const point = `${x(step.time).toFixed(1)},${y(value(step)).toFixed(1)}`;
    return index && value(steps[index - 1]) !== null ? `L${point}` : `M${point}h0`;
  });
  return moves.join("");
}

function armBands(experiment, from, to, x, bottom) {
  if (!experiment || experiment.split) return [];
  return experiment.slices.map((slice) => {
    const start = Math.max(slice.start, experiment.started, from);
    const end = Math.min(slice.start + experiment.slice_s, experiment.ended ?? to);
    return box(`band ${armHue(experiment, slice.arm)}`, x(start), CHART.top, x(end), bottom);
  });
}

function drawLegend(figure, series, format, limit, step) {
  const keys = series.map(({ name, hue, value }) => {
    const reading = step && value(step) !== null ? format(value(step)) : UNKNOWN;
    return html("span", `key ${hue}`, `${name} `, html("b", "", reading));
  });
  figure.querySelector(".legend").replaceChildren(...keys);
  if (limit !== null) figure.querySelector("small").textContent = limit ? `SLO ${format(limit)}` : "no limit";
}

// series: [{name, hue, value(step)}]. The legend reads the step under the pointer, or else the latest.
function drawChart(figure, snapshot, series, format, limit = null) {
  const seconds = Math.max(60, Math.min(300, 60 * Math.ceil(snapshot.steps.length / 30)));
  const from = snapshot.time - seconds;
  const steps = snapshot.steps.filter((step) => step.time >= from);
  const most = roundUp(Math.max(2, 1.15 * limit, ...series.flatMap(({ value }) => steps.map(value))));
  const plot = figure.querySelector("svg");
  const [right, bottom] = [plot.clientWidth, CHART.height - CHART.bottom];
  const [x, y] = [scale(from, snapshot.time, CHART.left, right), scale(0, most, bottom, CHART.top)];
  const pointed = pointerX === null ? null : steps.find((step) => x(step.time) >= pointerX);

  const parts = armBands(snapshot.experiment, from, snapshot.time, x, bottom);
  for (const tick of [0, most / 2, most]) {
    parts.push(line("grid", CHART.left, y(tick), right, y(tick)));
    parts.push(label(CHART.left - 6, y(tick) + 4, "end", limit !== null && tick ? format(tick) : String(tick)));
  }
  parts.push(label(CHART.left, CHART.height - 3, "start", `${seconds / 60} min ago`));
  const moment = pointed ? new Date(1000 * pointed.time).toLocaleTimeString() : "now";
  parts.push(label(right, CHART.height - 3, "end", moment));
  for (const { hue, value } of series) {
    parts.push(svg("path", { class: `series ${hue}`, d: seriesPath(steps, value, x, y) }));
  }
  if (limit) parts.push(line("limit", CHART.left, y(limit), right, y(limit)));
  if (pointed) parts.push(line("zero", x(pointed.time), CHART.top, x(pointed.time), bottom));
  plot.setAttribute("height", CHART.height);
  plot.replaceChildren(...parts);
  drawLegend(figure, series, format, limit, pointed ?? steps.at(-1));
}

// Requests end in bursts, so a rate over one step is mostly noise.
function smoothed(steps, name) {
  return (step) => {
    const last = steps.indexOf(step);
    const run = steps.slice(Math.max(last + 1 - SMOOTHING_STEPS, 0), last + 1);
    return run.reduce((sum, each) => sum + each.figures[name], 0) / run.length;
  };
}

function drawCharts(snapshot) {
  const latency = (name) => [
    { name: "p50", hue: "second", value: (step) => step.figures[name].p50 },
    { name: "p95", hue: "main", value: (step) => step.figures[name].p95 },
  ];
  const rates = [
    { name: "offered", hue: "second", value: smoothed(snapshot.steps, "offered_rps") },
    { name: "good", hue: "main", value: smoothed(snapshot.steps, "goodput_rps") },
  ];
  const load = [
    { name: "in flight", hue: "main", value: (step) => step.inflight },
    { name: "queued", hue: "alarm", value: (step) => step.queued },
  ];
  drawChart(byId("goodput"), snapshot, rates, rate);
  drawChart(byId("ttft"), snapshot, latency("ttft_ms"), duration, 1000 * snapshot.slo.ttft);
  if (snapshot.slo.ttft_per_1k) byId("ttft").querySelector("small").append(", more for long prompts");
  drawChart(byId("tpot"), snapshot, latency("tpot_ms"), duration, 1000 * snapshot.slo.tpot);
  drawChart(byId("queue"), snapshot, load, count);
}
