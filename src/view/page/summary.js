// The answer: whether it fits, what takes the memory, and what was done to fit.

const MEANINGS = {
  weights: "stay on the device",
  optimiser: "its moments",
  cache: "keys and values of the whole context",
  input: "given to this run",
  activation: "goes to a later layer",
  saved: "waits for backward",
  gradient: "computed by backward",
  output: "returned by this run",
  "streamed weight": "uploaded for its use",
  "streamed state": "uploaded for its update",
  unused: summary.others.length ? "gaps, and room for the other plans" : "gaps and spare room",
  staging: "buffers for transfers",
};

function showBar() {
  const { total, budget, shares } = summary;
  const percent = (part) => `${(100 * part) / Math.max(total, budget)}%`;
  const segment = (share) => element("span", { title: share.name, style: `width: ${percent(share.bytes)}; background: ${colourOf(share.name)}` });
  byId("bar").append(...shares.map(segment));
  if (budget === null) return;
  const isEarly = budget < total / 2;
  const place = isEarly ? `left: ${percent(budget)}` : `right: calc(100% - ${percent(budget)})`;
  byId("bar").append(element("span", { id: "limit", className: isEarly ? "early" : "", style: place }, "budget ", figure(budget)));
}

function showShares() {
  const row = (heading, size, meaning) => {
    const cells = [figure(size), `${WHOLE.format((100 * size) / summary.total)}%`, meaning].map((it) => element("td", {}, it));
    return element("tr", {}, element("th", { scope: "row" }, ...heading), ...cells);
  };
  const rows = summary.shares.map((it) => row([swatch(it.name), it.name], it.bytes, MEANINGS[it.name]));
  byId("shares").tBodies[0].append(...rows, row(["total"], summary.total, ""));
}

function showFacts() {
  const fact = (id, name, value, note) => byId("facts").append(element("dt", {}, name), element("dd", { id }, value, element("small", {}, note)));
  const onHost = summary.onHost.map((it) => `${bytes(it.bytes)} of ${it.name}`).join("; ");
  const streamed = summary.streamed ? `, of which ${bytes(summary.streamed)} are frozen weights` : "";
  fact("time", "estimated time", figure(summary.milliseconds, summary.time), summary.work);
  fact("arena", "arena", figure(plan.arena), summary.comparison);
  if (summary.others.length) fact("others", "other plans", `${summary.others.length} in the same arena`, summary.others.join("; "));
  if (summary.host) fact("host", "host memory", figure(summary.host), `beside the device's: ${onHost}`);
  if (summary.moved) fact("moved", "transfers", figure(summary.moved), `between the host and the device${streamed}`);
}

function showSummary() {
  const list = (id, lines) => fill(byId(id), lines.map((line) => element("li", {}, ...sentence(line))));
  byId("verdict").textContent = summary.verdict;
  if (summary.budget !== null) byId("answer").className = summary.fits ? "fits" : "refused";
  byId("refusal").hidden = summary.fits;
  byId("to-fit").hidden = !summary.measures.length;
  byId("cost").textContent = summary.cost;
  for (const id of ["obstacles", "remedies", "measures"]) list(id, summary[id]);
  showBar();
  showShares();
  showFacts();
}
