// Polls the gateway, and asks for the admin key when it needs one.

const POLL_MS = 2000;
const STALE_S = 6;
const main = document.querySelector("main");
let latest = null;
let received = null;
let failed = false;
let timer = null;

function draw() {
  if (!latest || main.hidden) return;
  const parts = [drawFacts, drawNotices, drawModels, drawDiagnosis, drawTiles, drawCharts, drawReasons];
  for (const part of [...parts, drawExperiment, drawPools, drawReplicas, drawInForce]) part(latest);
}

// On its own timer, since a gateway that hangs fails no poll for a while. The age is outside the live region.
function drawLink() {
  const [state, since] = byId("link").children;
  if (!byId("login").hidden || !(latest || failed)) return [state, since].forEach((part) => part.replaceChildren());
  const seconds = (Date.now() - received) / 1000;
  const stale = failed || seconds > STALE_S;
  const [tone, text] = stale ? ["bad", "the gateway does not answer"] : latest.draining ? ["warn", "draining"] : ["good", "live"];
  morphChildren(state, [html("span", `dot ${tone}`, text)]);
  since.textContent = stale && latest ? `; this data is ${age(seconds)} old` : "";
  main.classList.toggle("stale", stale);
}

function askForKey(refused) {
  sessionStorage.removeItem("weir-key");
  if (refused) byId("login-note").replaceChildren(html("span", "bad", "That key is wrong."));
  byId("facts").replaceChildren();
  [main.hidden, byId("login").hidden] = [true, false];
  drawLink();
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
    [received, failed] = [Date.now(), false];
  } catch {
    failed = true;
  }
  timer = setTimeout(poll, POLL_MS);
  drawLink();
  draw();
}

byId("login").addEventListener("submit", (event) => {
  event.preventDefault();
  sessionStorage.setItem("weir-key", byId("key").value.trim());
  byId("key").value = "";
  poll();
});
for (const plot of document.querySelectorAll("figure svg")) {
  for (const type of ["pointermove", "pointerleave", "keydown", "blur"]) {
    plot.addEventListener(type, (event) => {
      pointAt(event, latest);
      drawCharts(latest);
    });
  }
}
addEventListener("resize", draw);
setInterval(drawLink, 1000);
poll();
