// Polls the gateway, and asks for the admin key when it needs one.

const POLL_MS = 2000;
const main = document.querySelector("main");
let latest = null;
let timer = null;

function drawFacts({ policy, slo, other_slos, simulated, version, background_errors, time }) {
  const chip = (name, value) => html("span", "chip", html("span", "muted", name), html("b", "", value));
  const limits = ["ttft", "tpot", "e2e"].filter((name) => slo[name] !== null);
  const growth = (per1k) => (per1k ? ` + ${duration(1000 * per1k)}/1k` : "");
  const limit = (name) => `${name.toUpperCase()} ${duration(1000 * slo[name])}${growth(slo[`${name}_per_1k`])}`;
  const text = limits.map(limit).join(" · ");
  byId("facts").replaceChildren(chip("Policy", policy), chip("SLO", text || "none"));
  if (simulated) byId("facts").append(html("span", "chip warn", "Simulated replicas"));
  for (const failure of background_errors) {
    const ago = duration(1000 * Math.round(time - failure.time));
    const note = html("span", "chip bad", `Task ${failure.task} failed ${failure.count} times, last ${ago} ago`);
    note.title = failure.error;
    byId("facts").append(note);
  }
  document.querySelector("footer").textContent = [
    `weir ${version}. Tiles cover the last 30 seconds, and requests count when they end.`,
    "Traffic is this gateway's; an experiment covers all gateways that share its Redis.",
    other_slos ? "Some models or classes are held to their own SLO." : "",
  ].join(" ");
}

function draw() {
  if (!latest || main.hidden) return;
  drawFacts(latest);
  drawTiles(latest);
  drawCharts(latest);
  drawExperiment(latest.experiment);
  drawPools(latest.pools);
  drawReplicas(latest.replicas);
  drawReasons(latest.steps);
}

function showLink(tone, text) {
  byId("link").replaceChildren(html("span", `dot ${tone}`, text));
  main.classList.toggle("stale", tone !== "good");
}

function askForKey(refused) {
  sessionStorage.removeItem("weir-key");
  if (refused) byId("login-note").replaceChildren(html("span", "bad", "That key is wrong."));
  for (const id of ["facts", "link"]) byId(id).replaceChildren();
  [main.hidden, byId("login").hidden] = [true, false];
  byId("key").focus();
}

async function poll() {
  clearTimeout(timer);
  const key = sessionStorage.getItem("weir-key");
  try {
    const headers = key ? { authorization: `Bearer ${key}` } : {};
    const response = await fetch("admin/dashboard", { headers, signal: AbortSignal.timeout(10000) });
    if (response.status === 401) return askForKey(key !== null);
    if (!response.ok) throw new Error(response.statusText);
    latest = await response.json();
    [main.hidden, byId("login").hidden] = [false, true];
    showLink("good", "live");
  } catch {
    showLink("bad", "the gateway does not answer; retrying");
  }
  timer = setTimeout(poll, POLL_MS);
  draw();
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("weir-key", byId("key").value.trim());
  byId("key").value = "";
  poll();
});
for (const plot of document.querySelectorAll("figure svg")) {
  for (const type of ["pointermove", "pointerleave"]) {
    plot.addEventListener(type, (event) => {
      pointerX = type === "pointermove" ? event.offsetX : null;
      drawCharts(latest);
    });
  }
}
addEventListener("resize", draw);
poll();
