// Memory against estimated time, as a chart beside its table.

const { points } = plan.curve;
let chosenPoint = null;

function shape(tag, attributes, ...children) {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// A logarithmic scale that holds the values, between two pixels. Its ticks are round in `base`.
function logScale(values, [from, to], base, count) {
  const [low, high] = [Math.min(...values) / 1.15, Math.max(...values) * 1.15];
  const [least, most] = [low, high].map((value) => Math.log(value) / Math.log(base));
  const multiples = (power) => (base === 10 && most - least < 2.5 ? [1, 2, 5] : [1]).map((factor) => factor * base ** power);
  const round = high / low > 4 ? ticks([least - 1, most], 2, count + 1).flatMap(multiples) : ticks([low, high], base, count);
  return {
    at: (value) => from + (Math.log(value / low) / Math.log(high / low)) * (to - from),
    ticks: round.filter((value) => low <= value && value <= high),
  };
}

function drawChart() {
  const { width, height } = byId("chart").getBoundingClientRect();
  const [left, right, top, bottom] = [56, width - 12, 22, height - 36];
  const sizes = logScale([...points.map((it) => it.total_bytes), summary.total], [left, right], 2, (right - left) / 80);
  const microseconds = logScale([...points.map((it) => it.estimated_ms), summary.milliseconds].map((ms) => 1000 * ms), [bottom, top], 10, 6);
  const [x, y] = [sizes.at, (ms) => microseconds.at(1000 * ms)];
  const label = (x, y, anchor, text) => shape("text", { x, y, "text-anchor": anchor }, text);

  const timeTick = (ms) => {
    const text = ms >= 1000 ? `${ms / 1000} s` : `${ms} ms`;
    return [shape("line", { x1: left, x2: right, y1: y(ms), y2: y(ms) }), label(left - 6, y(ms) + 4, "end", text)];
  };
  const sizeTick = (size) => [shape("line", { x1: x(size), x2: x(size), y1: top, y2: bottom }), label(x(size), bottom + 15, "middle", bytes(size))];
  const dot = (point, position) => {
    const place = { cx: x(point.total_bytes), cy: y(point.estimated_ms), r: 4, class: position === chosenPoint ? "chosen" : "" };
    const circle = shape("circle", place, shape("title", {}, `${bytes(point.total_bytes)}, ${duration(point.estimated_ms)}`));
    circle.onclick = () => choosePoint(position);
    return circle;
  };
  const [ownX, ownY, limit] = [x(summary.total), y(summary.milliseconds), x(summary.budget)];
  const isAtRight = ownX > right - 70;
  const hasLimit = left <= limit && limit <= right;
  byId("chart").replaceChildren(
    ...microseconds.ticks.flatMap((it) => timeTick(it / 1000)),
    ...sizes.ticks.filter((size) => x(size) < right - 16).flatMap(sizeTick),
    label(0, 11, "start", "estimated time"),
    label((left + right) / 2, height - 3, "middle", "device memory; both scales are logarithmic"),
    ...(hasLimit ? [shape("line", { class: "limit", x1: limit, x2: limit, y1: top, y2: bottom }), label(limit, top - 4, "middle", "budget")] : []),
    shape("polyline", { points: points.map((it) => `${x(it.total_bytes)},${y(it.estimated_ms)}`).join(" ") }),
    ...points.map(dot),
    shape("rect", { class: "own", x: ownX - 7, y: ownY - 7, width: 14, height: 14 }),
    label(ownX + (isAtRight ? 6 : 10), ownY - 11, isAtRight ? "end" : "start", "this plan"),
  );
}

function choosePoint(position) {
  chosenPoint = position;
  byId("points").querySelectorAll("input")[position].checked = true;
  const done = points[position].measures.join("; ") || "no measure is needed";
  byId("point").replaceChildren(element("code", {}, plan.curve.budgets[position]), ": ", ...sentence(`${done}.`));
  drawChart();
}

function showCurve() {
  if (!points.length) {
    byId("no-curve").append(element("code", {}, plan.curve.setting), " adds a chart of memory against time, from the smallest plan to the plain one.");
    [byId("no-curve").hidden, byId("costs").hidden] = [false, true];
    return;
  }
  const row = ([budget, ...figures], position) => {
    const radio = element("input", { type: "radio", name: "point", ariaLabel: `budget ${budget}` });
    const cells = figures.map((text) => element("td", {}, text));
    return element("tr", { onclick: () => choosePoint(position) }, element("th", { scope: "row" }, radio, budget), ...cells);
  };
  byId("points").tHead.append(element("tr", {}, ...plan.curve.headings.map((text) => element("th", {}, text))));
  byId("points").tBodies[0].append(...plan.curve.rows.map(row));
  byId("point").textContent = "Choose a point to see what it takes to fit.";
  new ResizeObserver(drawChart).observe(byId("chart"));
}
