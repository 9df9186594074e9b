// The latest experiment: its finding, its arms side by side, the interval, and each slice.

const armHue = (experiment, name) => `arm${experiment.arms.findIndex((arm) => arm.name === name)}`;

function armsTable(experiment) {
  const pair = (latency) => `${duration(latency.p50)} / ${duration(latency.p95)}`;
  const rows = experiment.arms.map((arm, index) => {
    const notes = Object.entries(arm.settings).map(([key, value]) => `${key} ${value}`);
    if (experiment.split) notes.push(`${percent(experiment.split[index], 0)} of sessions`);
    else if (arm.name !== arm.policy) notes.unshift(arm.policy);
    if (arm.name === experiment.winner) notes.push("winner");
    if (arm.name === experiment.current_arm) notes.push("in force");
    if (arm.name === experiment.stopped_arm) notes.push("stopped");
    return [
      [html("b", `key ${armHue(experiment, arm.name)}`, arm.name), html("small", "", notes.join(", ") || "\u00a0")],
      [count(arm.requests), html("small", "", `${percent(arm.refused_share)} refused`)],
      [html("b", "", percent(arm.attainment)), html("small", "", `${percent(arm.token_attainment)} of tokens`)],
      [rate(arm.goodput_rps), html("small", "", "requests/s")],
      [pair(arm.ttft_ms), html("small", "", `p99 ${duration(arm.ttft_ms.p99)}`)],
      [pair(arm.tpot_ms), html("small", "", `p99 gap ${duration(arm.max_gap_ms.p99)}`)],
    ];
  });
  const head = ["Arm", "Requests", "Attainment", "Goodput", "TTFT p50 / p95", "TPOT p50 / p95"];
  return html("table", "", tableRows(head, rows));
}

function intervalChart({ difference, arms }, width) {
  const { estimate, low, high } = difference;
  const reach = 1.1 * Math.max(Math.abs(low), Math.abs(high), 0.01);
  const x = scale(-reach, reach, 0, width);
  const room = Math.floor(width / 14) - 13;
  const short = ({ name }) => (name.length > room ? `${name.slice(0, room - 1)}…` : name);
  const hue = low > 0 ? "arm1" : high < 0 ? "arm0" : "second";
  return svg(
    "svg",
    { viewBox: `0 0 ${width} 40`, class: hue, role: "img", "aria-label": "The difference and its interval" },
    line("grid", 0, 12, width, 12),
    line("zero", x(0), 2, x(0), 22),
    box("bar pending", x(low), 6, x(high), 18),
    svg("circle", { class: "bar", cx: x(estimate), cy: 12, r: 5 }),
    label(0, 35, "start", `← ${short(arms[0])} is better`),
    label(x(0), 35, "middle", "0"),
    label(width, 35, "end", `${short(arms[1])} is better →`),
  );
}

function slicesChart(experiment, width) {
  const y = scale(0, 1, 76, 6);
  const pitch = (width - 36) / Math.max(experiment.slices.length, 20);
  const bars = experiment.slices.map((slice, index) => {
    const left = 36 + index * pitch;
    const top = y(slice.requests ? slice.good / slice.requests : 0) - 1;
    const classes = `bar ${armHue(experiment, slice.arm)} ${slice.unfinished || !slice.requests ? "pending" : ""}`;
    const tip = svg("title", {}, `${slice.arm}: ${slice.good} good of ${slice.requests}`);
    return box(classes, left, top, left + 0.8 * pitch, y(0), tip);
  });
  const axis = [0, 1].flatMap((tick) => [
    line("grid", 36, y(tick), width, y(tick)),
    label(30, y(tick) + 4, "end", percent(tick, 0)),
  ]);
  const floor = experiment.guardrail && line("limit", 36, y(experiment.guardrail), width, y(experiment.guardrail));
  return svg("svg", { viewBox: `0 0 ${width} 82`, role: "img", "aria-label": "Attainment by slice" }, axis, bars, floor);
}

function howToStart(keyed) {
  const url = new URL(".", location).href.slice(0, -1);
  const command = html("code", "", `weir experiment start round-robin,slack --url ${url} --admin-key KEY`);
  const first = ["Starting one needs an admin key: restart the gateway with ", html("code", "", "--admin-key KEY"), ", then run "];
  return html("p", "muted", "None has run. ", keyed ? "Try " : first, command);
}

function drawExperiment({ experiment, keyed }) {
  const [words, charts] = byId("experiment").children;
  charts.hidden = !experiment;
  if (!experiment) return show(words, html("h2", "", "Experiment"), howToStart(keyed));
  const { difference, guardrail } = experiment;
  const facts = [
    experiment.state === "guardrail" ? "ended by its guardrail" : experiment.state,
    ...(experiment.split ? [`pools of ${experiment.model}`] : []),
    `${duration(1000 * experiment.slice_s)} slices`,
    ...(experiment.split ? [] : [`${duration(1000 * experiment.washout_s)} wash-out`, `${difference.pairs} pairs`]),
    ...(guardrail ? [`guardrail ${percent(guardrail, 0)}`] : []),
  ];
  const title = html("h2", "", `Experiment: ${experiment.name}`, html("small", "", ` ${facts.join(" · ")}`));
  const finding = html("p", `finding ${experiment.stopped_arm ? "bad" : ""}`, experiment.finding);
  const warnings = experiment.warnings.map((warning) => html("p", "bad", warning));
  show(words, title, finding, warnings, armsTable(experiment));
  const width = charts.clientWidth;
  const caption = `Difference in ${difference.metric}, with its ${percent(difference.confidence, 0)} interval`;
  const interval = difference.low === null ? [] : [html("p", "caption", caption), intervalChart(experiment, width)];
  show(charts, interval, html("p", "caption", "Attainment by slice"), slicesChart(experiment, width));
}
