// The answer first: what needs attention, each model's state, the diagnosis, and the totals.

const MODEL_STATES = {
  down: ["bad", "No live replica"],
  missing: ["bad", "Missing its SLO", "Not answering all"],
  slipping: ["warn", "Slipping", "Not answering all"],
  degraded: ["warn", "Short of replicas"],
  meeting: ["good", "Meeting its SLO"],
  no_slo: ["muted", "Answering; no SLO"],
  idle: ["muted", "No request ended"],
}; // the tone, the words, and those for a model with no SLO
const AS_CONFIGURED = "as configured";
const STUCK_S = 10;

const chip = (name, value) => html("span", "chip", html("span", "muted", name), " ", html("b", "", value));
const limitsOf = (slo) => ["ttft", "tpot", "e2e"].filter((name) => slo[name] !== null);
const sloText = (slo) => limitsOf(slo).map((name) => `${name.toUpperCase()} ${limitText(slo, name)}`).join(" · ");

function limitText(slo, name) {
  const growth = slo[`${name}_per_1k`];
  return duration(1000 * slo[name]) + (growth ? ` + ${duration(1000 * growth)}/1k` : "");
}

// A limit that grows with the prompt says nothing about a percentile.
function latencyTone(figures, slo, name) {
  const { p95 } = figures[`${name}_ms`];
  if (!slo || slo[name] === null || slo[`${name}_per_1k`] || p95 === null) return "";
  return p95 > 1000 * slo[name] ? "bad" : "good";
}

function drawFacts({ policy, in_force, slo, other_slos, simulated, version, time }) {
  show(
    byId("facts"),
    chip("Policy", in_force.reason === AS_CONFIGURED ? policy : `${policy} · ${in_force.reason}`),
    chip("SLO", other_slos ? "by model or class" : sloText(slo) || "none"),
    simulated ? html("span", "chip warn", "Simulated replicas") : null,
  );
  show(
    document.querySelector("footer"),
    `weir ${version}, as of ${new Date(1000 * time).toLocaleString()}. Tiles cover the last 30 seconds, and requests `,
    "count when they end. Traffic is this gateway's; an experiment covers all gateways that share its Redis.",
  );
}

function drawNotices({ draining, config, redis, background_errors, slo, other_slos, steps, time }) {
  const notices = [];
  const notice = (hue, lead, text) => notices.push(html("p", `card notice ${hue}`, html("b", "", lead), ` ${text}`));
  if (draining) notice("caution", "This gateway is draining.", "It stops once its requests have ended.");
  if (config.error) notice("alarm", "The last reload was rejected.", `The old configuration is in force. ${config.error}`);
  if (config.needs_restart.length) notice("caution", "Changes wait for a restart:", config.needs_restart.join(", "));
  if (redis === "down") notice("alarm", "Redis is unreachable.", "Load, limits and experiments are not shared.");
  for (const { task, count, error, time: last } of background_errors) {
    notice("alarm", `Task ${task} failed ${count} times, last ${age(time - last)} ago.`, error);
  }
  const behind = steps.length ? time - steps.at(-1).time : 0;
  if (behind > STUCK_S) notice("alarm", `The figures are ${age(behind)} old.`, "The gateway has not updated them.");
  if (!other_slos && !sloText(slo)) {
    notice("", "No SLO is set,", "so any whole answer counts, however slow. Set one with --slo ttft=1s,tpot=50ms.");
  }
  show(byId("notices"), notices);
}

function drawModels({ models }) {
  const rows = models.map(({ model, service_class, state, slo, live, replicas, external, recent, offered, good }) => {
    const [tone, words, unjudged = words] = MODEL_STATES[state];
    const latency = (name) => html("span", latencyTone(recent, state !== "down" && slo, name), duration(recent[`${name}_ms`].p95));
    const judged = ["missing", "slipping", "meeting"].includes(state);
    const capacity = [replicas || !external ? `${live} of ${replicas} replicas live` : "", external ? "external pool" : ""];
    return [
      [
        model ? html("b", "", model, service_class && ` · class ${service_class}`) : "Refused before a model was read",
        html("small", "", sloText(slo) || "no SLO"),
      ],
      [
        html("b", `dot ${tone}`, !model && judged ? "Refused" : sloText(slo) ? words : unjudged),
        model ? html("small", "", capacity.filter(Boolean).join(" + ")) : null,
      ],
      [html("b", judged ? tone : "", percent(recent.attainment)), sloText(slo) ? null : html("small", "", "answered")],
      rate(recent.offered_rps),
      percent(recent.refused_share),
      latency("ttft"),
      latency("tpot"),
      `${count(good)} of ${count(offered)}`,
    ];
  });
  const head = ["Model", "State", "Attainment", "Requests/s", "Refused", "TTFT p95", "TPOT p95", "Good in 5 min"];
  const none = html("caption", "bad", "No replica has listed a model yet.");
  show(byId("models").querySelector("table"), rows.length ? tableRows(head, rows) : none);
}

function drawDiagnosis({ diagnosis: { cause, finding, evidence, advice, command } }) {
  const section = byId("diagnosis");
  const placeholders = [
    /\bLOG\b/.test(command) ? "LOG is the file that --request-log writes." : "",
    /\bPROFILE\b/.test(command) ? "PROFILE is a profile of a replica, which weir fit makes." : "",
  ];
  section.classList.toggle("alarm", !["healthy", "no_data"].includes(cause));
  show(
    section,
    html("h2", "", "Diagnosis ", html("small", "", "last 30 seconds")),
    html("p", "finding", finding),
    html("ul", "", evidence.map((each) => html("li", "", each))),
    advice ? html("p", "", html("b", "", "Next: "), advice) : null,
    command ? html("p", "", html("code", "", command), " ", html("small", "muted", placeholders.join(" "))) : null,
  );
}

function tile(name, value, note, tone = "") {
  return html("div", "card tile", html("p", "muted", name), html("b", tone, value), html("p", "muted", note));
}

// Only a model has a state. The totals take a colour from an SLO only if it is the only one.
function drawTiles({ recent, slo, other_slos, queued, waiting_sessions, replicas }) {
  const latency = (name, note) =>
    tile(`${name.toUpperCase()} p95`, duration(recent[`${name}_ms`].p95), note, latencyTone(recent, !other_slos && slo, name));
  const judged = other_slos || sloText(slo);
  show(
    byId("tiles"),
    tile(judged ? "Goodput" : "Answers", `${rate(recent.goodput_rps)}/s`, `of ${rate(recent.offered_rps)}/s offered`),
    tile(judged ? "Attainment" : "Answered", percent(recent.attainment), `${percent(recent.refused_share)} refused`),
    latency("ttft", `median ${duration(recent.ttft_ms.p50)}`),
    latency("tpot", `p99 longest gap ${duration(recent.max_gap_ms.p99)}`),
    tile("Queued now", count(queued), `${count(sum(replicas, (each) => each.inflight))} in flight`),
    tile("Sessions in caches", count(sum(replicas, (each) => each.resident_sessions)), `${count(waiting_sessions)} wait for room`),
  );
}
