// Lines over the last few minutes, shaded by the experiment's arms.

const CHART = { height: 150, left: 48, top: 8, bottom: 18 };
const SMOOTHING_STEPS = 4;
let pointedTime = null; // by the pointer or the arrow keys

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

function drawLegend(figure, series, format, step) {
  const keys = series.map(({ name, hue, value }) => {
    const reading = step && value(step) !== null ? format(value(step)) : UNKNOWN;
    return html("span", `key ${hue}`, `${name} `, html("b", "", reading));
  });
  show(figure.querySelector(".legend"), keys);
}

const chartSeconds = (steps) => Math.max(60, Math.min(300, 60 * Math.ceil(steps.length / 30)));

// series: [{name, hue, value(step)}]. The legend reads the step under the pointer, or else the latest.
function drawChart(figure, snapshot, series, format, limit = null) {
  const seconds = chartSeconds(snapshot.steps);
  const from = snapshot.time - seconds;
  const steps = snapshot.steps.filter((step) => step.time >= from);
  const most = roundUp(Math.max(2, 1.15 * limit, ...series.flatMap(({ value }) => steps.map(value))));
  const plot = figure.querySelector("svg");
  const [right, bottom] = [plot.clientWidth, CHART.height - CHART.bottom];
  const [x, y] = [scale(from, snapshot.time, CHART.left, right), scale(0, most, bottom, CHART.top)];
  const pointed = pointedTime === null ? null : steps.find((step) => step.time >= pointedTime);

  const parts = armBands(snapshot.experiment, from, snapshot.time, x, bottom);
  const empty = steps.every((step) => series[0].value(step) === null);
  for (const tick of empty && !limit ? [0] : [0, most / 2, most]) {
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
  if (empty) {
    parts.push(label((CHART.left + right) / 2, y(most / 4), "middle", limit === null ? "No data yet" : "No streamed answers"));
  }
  plot.setAttribute("viewBox", `0 0 ${right} ${CHART.height}`);
  plot.replaceChildren(...parts);
  drawLegend(figure, series, format, pointed ?? steps.at(-1));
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
  for (const name of ["ttft", "tpot"]) {
    const { slo, other_slos } = snapshot;
    const note = other_slos ? "all models; their SLOs differ" : slo[name] ? `SLO ${limitText(slo, name)}` : "no limit";
    show(byId(name).querySelector("small"), note);
    drawChart(byId(name), snapshot, latency(`${name}_ms`), duration, other_slos ? 0 : 1000 * slo[name]);
  }
  drawChart(byId("queue"), snapshot, load, count);
}

function pointAt(event, { steps, time }) {
  const direction = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (event.type === "pointermove") {
    pointedTime = scale(CHART.left, event.currentTarget.clientWidth, time - chartSeconds(steps), time)(event.offsetX);
  } else if (direction && steps.length) {
    const at = pointedTime === null ? -1 : steps.findIndex((step) => step.time >= pointedTime);
    pointedTime = steps[Math.min(Math.max((at < 0 ? steps.length : at) + direction, 0), steps.length - 1)].time;
  } else if (event.type !== "keydown") {
    pointedTime = null;
  }
}
