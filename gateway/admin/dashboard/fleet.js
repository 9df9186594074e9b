// The detail: why requests were not good, the pools, the replicas, and the settings in force.

const STATE_TONES = { up: "good", starting: "warn", silent: "warn", draining: "warn" };
const VERDICTS = {
  refused: ["bad", "Refused"],
  failed: ["bad", "Failed"],
  ttft: ["warn", "Late"],
  tpot: ["warn", "Late"],
  e2e: ["warn", "Late"],
  cancelled: ["warn", "Abandoned late"],
  invalid: ["muted", "Caller's error"],
  left: ["muted", "Abandoned in time"],
};

function nameCounts(named, requests, nameless) {
  const line = (name, n) => html("span", "name", name, " ", html("b", "", count(n)));
  const rest = requests - sum(named, ([, n]) => n);
  const lines = named.map(([name, n]) => line(html("span", name ? "" : "muted", name || nameless), n));
  return rest ? [...lines, line(html("span", "muted", "others"), rest)] : lines;
}

function drawReasons({ reasons, steps }) {
  const order = Object.keys(VERDICTS);
  const most = Math.max(...reasons.map((each) => each.requests));
  const rows = [...reasons]
    .sort((a, b) => order.indexOf(a.verdict) - order.indexOf(b.verdict))
    .map(({ verdict, code, meaning, requests, tenants, models }) => {
      const [tone, words] = VERDICTS[verdict];
      return [
        [html("b", tone, `${words}: `), `${meaning} `, html("code", "", code)],
        [count(requests), meter(requests / most, { bad: "alarm", warn: "caution", muted: "second" }[tone])],
        nameCounts(tenants, requests, "no tenant"),
        nameCounts(models, requests, "no known model"),
      ];
    });
  const unstreamed = sum(steps, (step) => step.unstreamed);
  const notes = [
    rows.length ? "" : "None.",
    reasons.some(({ verdict }) => VERDICTS[verdict][0] === "muted") ? "Attainment leaves out the grey kinds." : "",
    unstreamed ? `Answers not streamed: ${count(unstreamed)}. They have no TTFT or TPOT; their whole time is judged.` : "",
  ];
  const table = rows.length ? html("table", "", tableRows(["Why", "Requests", "By tenant", "By model"], rows)) : null;
  show(byId("reasons").lastElementChild, table, html("p", "muted", notes.join(" ")));
}

function drawPools({ pools }) {
  const rows = pools.map((each) => [
    [each.pool, html("small", "", each.model)],
    each.external ? "external" : html("span", `dot ${each.usable ? "good" : "bad"}`, `${each.usable} usable`),
    [each.weight !== null && percent(each.weight), each.overflow && "overflow"].filter(Boolean).join(" + ") || UNKNOWN,
    count(each.requests),
    [percent(each.share), meter(each.share)],
  ]);
  byId("pools").hidden = !rows.length;
  show(byId("pools").querySelector("table"), tableRows(["Pool", "Replicas", "Weight", "Requests", "Share"], rows));
}

// Those that are not up come first. What one last reported before it went down is not shown.
function drawReplicas({ replicas }) {
  const pooled = replicas.some((replica) => replica.pool !== "default");
  const busiest = Math.max(1, ...replicas.map((replica) => replica.inflight));
  const rows = [...replicas]
    .sort((a, b) => (a.state === "up") - (b.state === "up"))
    .map((replica) => {
      const reported = (name) => (replica.state === "down" ? null : replica[name]);
      const [usage, hits] = [reported("kv_usage"), reported("cache_hit_rate")];
      return [
        [replica.name, html("small", "", (pooled ? `${replica.pool} · ` : "") + replica.models.join(", "))],
        [
          html("span", `dot ${STATE_TONES[replica.state] ?? "bad"}`, replica.state),
          replica.reason && html("small", "", replica.reason),
        ],
        [count(replica.inflight), meter(replica.inflight / busiest)],
        count(reported("running")),
        count(reported("waiting")),
        count(replica.resident_sessions),
        [percent(usage, 0), meter(usage, usage > 0.9 ? "alarm" : "main")],
        [percent(hits, 0), meter(hits)],
      ];
    });
  const head = ["Replica", "Health", "In flight", "Running", "Waiting", "Sessions", "KV use", "Cache hits"];
  show(byId("replicas").querySelector("table"), tableRows(head, rows));
  show(byId("replicas").querySelector("small"), `${sum(replicas, (each) => each.usable)} of ${replicas.length} usable`);
}

function drawInForce({ in_force: { reason, weights = {}, ...settings }, configured_policy, config }) {
  const shares = (pools) => Object.entries(pools).map((pair) => pair.join(" ")).join(" · ");
  const source = config.path ? `${config.path} and the flags` : "the flags";
  const why = `Set by ${reason}, over ${source}, where the policy is ${configured_policy}.`;
  show(
    byId("in-force"),
    html("h2", "", "In force"),
    html("p", "", reason === AS_CONFIGURED ? `As configured by ${source}.` : why),
    Object.entries(settings).map(([name, value]) => chip(name, String(value ?? "not set"))),
    Object.entries(weights).map(([model, pools]) => chip(`weights of ${model}`, shares(pools))),
  );
}
