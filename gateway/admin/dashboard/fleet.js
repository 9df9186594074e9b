// The headline tiles, the pools, the replicas, and why requests were not good.

const STATE_TONES = { up: "good", starting: "warn", draining: "warn" };
const MISSES = { ttft: "over the TTFT limit", tpot: "over the TPOT limit", e2e: "over the E2E limit" };

function tile(name, value, note, tone = "") {
  return html("div", "card tile", html("p", "muted", name), html("b", tone, value), html("p", "muted", note));
}

function latencyTile(name, latency, limit, note) {
  const tone = limit === null || latency.p95 === null ? "" : latency.p95 > 1000 * limit ? "bad" : "good";
  return tile(`${name} p95`, duration(latency.p95), note, tone);
}

function drawTiles({ recent, slo, queued, waiting_sessions, replicas }) {
  const inflight = replicas.reduce((sum, replica) => sum + replica.inflight, 0);
  const tone = recent.attainment === null ? "" : recent.attainment >= 0.9 ? "good" : "bad";
  byId("tiles").replaceChildren(
    tile("Goodput", `${rate(recent.goodput_rps)}/s`, `of ${rate(recent.offered_rps)}/s offered`),
    tile("Attainment", percent(recent.attainment), `${percent(recent.token_attainment)} of tokens`, tone),
    latencyTile("TTFT", recent.ttft_ms, slo.ttft_per_1k ? null : slo.ttft, `median ${duration(recent.ttft_ms.p50)}`),
    latencyTile("TPOT", recent.tpot_ms, slo.tpot, `p99 longest gap ${duration(recent.max_gap_ms.p99)}`),
    tile("Queued now", count(queued), `${count(waiting_sessions)} of them sessions; ${count(inflight)} in flight`),
    tile("Refused", percent(recent.refused_share), `of ${count(recent.requests)} requests`),
  );
}

function drawPools(pools) {
  const rows = pools.map((each) =>
    row(
      [each.pool, html("small", "", each.model)],
      each.external ? "external" : html("span", `dot ${each.usable ? "good" : "bad"}`, `${each.usable} usable`),
      [each.weight !== null && percent(each.weight), each.overflow && "overflow"].filter(Boolean).join(" + ") || UNKNOWN,
      count(each.requests),
      [percent(each.share), meter(each.share)],
    ),
  );
  byId("pools").hidden = !rows.length;
  byId("pools").lastElementChild.replaceChildren(headings("Pool", "Replicas", "Weight", "Requests", "Share"), ...rows);
}

function drawReplicas(replicas) {
  const pooled = replicas.some((replica) => replica.pool !== "default");
  const busiest = Math.max(1, ...replicas.map((replica) => replica.inflight));
  const rows = replicas.map((replica) =>
    row(
      [replica.name, html("small", "", (pooled ? `${replica.pool} · ` : "") + replica.models.join(", "))],
      [
        html("span", `dot ${STATE_TONES[replica.state] ?? "bad"}`, replica.state),
        replica.reason && html("small", "text", replica.reason),
      ],
      [count(replica.inflight), meter(replica.inflight / busiest)],
      count(replica.running),
      count(replica.waiting),
      count(replica.resident_sessions),
      [percent(replica.kv_usage, 0), meter(replica.kv_usage, replica.kv_usage > 0.9 ? "alarm" : "main")],
      [percent(replica.cache_hit_rate, 0), meter(replica.cache_hit_rate)],
    ),
  );
  const head = headings("Replica", "Health", "In flight", "Running", "Waiting", "Sessions", "KV use", "Cache hits");
  byId("replicas").replaceChildren(head, ...rows);
  byId("replica-count").textContent = `${replicas.filter((each) => each.usable).length} of ${replicas.length} usable`;
}

function totals(steps, field) {
  const sums = new Map();
  for (const [reason, n] of steps.flatMap((step) => Object.entries(step[field]))) {
    sums.set(reason, (sums.get(reason) ?? 0) + n);
  }
  return [...sums].sort((a, b) => b[1] - a[1]);
}

function drawReasons(steps) {
  const tables = { refusals: totals(steps, "refusals"), misses: totals(steps, "misses") };
  const most = Math.max(...Object.values(tables).flat().map(([, n]) => n));
  for (const [id, reasons] of Object.entries(tables)) {
    const rows = reasons.map(([reason, n]) => row(MISSES[reason] ?? reason, [count(n), meter(n / most, "alarm")]));
    byId(id).replaceChildren(...(rows.length ? rows : [row(html("span", "muted", "None"))]));
  }
}
