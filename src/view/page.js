"use strict";
const byId = (id) => document.getElementById(id);
const plan = JSON.parse(byId("plan").textContent);
const { tensors, steps } = plan;
const ROLES = ["input", "activation", "saved", "gradient", "output"];
const LISTED = 100;

for (const tensor of tensors) Object.assign(tensor, { writers: [], readers: [], end: tensor.last + 1 });
steps.forEach((step, number) => {
  step.number = number;
  for (const id of step.writes) tensors[id].writers.push(step);
  for (const id of step.reads) {
    tensors[id].readers.push(step);
    // A tensor that is written over gives way in that step.
    if (step.writes.some((it) => tensors[it].address === tensors[id].address)) tensors[id].end = number;
  }
});
const placed = tensors.filter((tensor) => tensor.address !== null);
let selected = null;
let matches = null;

// Strings become text nodes, so a name is never markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function scaled(value, base, units) {
  const power = Math.min(units.length - 1, Math.max(0, Math.floor(Math.log(value) / Math.log(base) + 1e-9)));
  return `${Number((value / base ** power).toPrecision(4))} ${units[power]}`;
}
const bytes = (value) => scaled(value, 1024, ["B", "KiB", "MiB", "GiB"]);
const flops = (value) => scaled(value, 1000, ["", "k", "M", "G", "T"]);
const swatch = (role) => element("span", { className: "swatch", style: `background: var(--${role}, var(--faint))` });

// The map: the live bytes above, and below each tensor as a box of steps by addresses.

const canvas = byId("map");
const pen = canvas.getContext("2d");
const [LEFT, CURVE_TOP, CURVE_BOTTOM, MAP_TOP, FOOT] = [76, 20, 110, 138, 22];
const whole = { x: Math.max(steps.length, 1), y: Math.max(plan.arena, 1) };
let view = { x: [0, whole.x], y: [0, whole.y] };
let colours = {};
let isDrawDue = false;

const mapWidth = () => canvas.clientWidth - LEFT - 1;
const mapHeight = () => canvas.clientHeight - MAP_TOP - FOOT;
const length = ([start, end]) => end - start;

function requestDraw() {
  if (!isDrawDue) requestAnimationFrame(draw);
  isDrawDue = true;
}

function readColours() {
  const probe = byId("hint");
  for (const name of [...ROLES, "page", "panel", "rule", "ink", "faint"]) {
    probe.style.color = `var(--${name})`;
    colours[name] = getComputedStyle(probe).color;
  }
  probe.style.color = "";
  requestDraw();
}

function ticks([start, end], factors, base) {
  const unit = base ** Math.floor(Math.log(Math.max(1, (end - start) / 8)) / Math.log(base));
  const gap = unit * (factors.find((factor) => 8 * factor * unit >= end - start) ?? base);
  const first = Math.ceil(start / gap);
  return Array.from({ length: Math.floor(end / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

function draw() {
  isDrawDue = false;
  const [width, height] = [mapWidth(), mapHeight()];
  const x = (step) => LEFT + ((step - view.x[0]) / length(view.x)) * width;
  const y = (address) => MAP_TOP + (1 - (address - view.y[0]) / length(view.y)) * height;
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  drawAxes(x, y, width, height);
  for (const [top, bottom, paint] of [[CURVE_TOP - 1, CURVE_BOTTOM, drawCurve], [MAP_TOP, MAP_TOP + height, drawTensors]]) {
    pen.save();
    pen.beginPath();
    pen.rect(LEFT, top, width, bottom - top);
    pen.clip();
    paint(x, y);
    pen.setLineDash([4, 3]);
    pen.strokeStyle = colours.ink;
    pen.beginPath();
    [top, bottom].forEach((end) => pen.lineTo(x(plan.peak + 0.5), end));
    pen.stroke();
    pen.restore();
  }
}

function drawAxes(x, y, width, height) {
  const peak = steps[plan.peak];
  pen.fillStyle = colours.panel;
  pen.fillRect(LEFT, MAP_TOP, width, height);
  pen.fillStyle = colours.faint;
  if (peak) pen.fillText(`Live bytes. The dashed line is the peak, at step ${plan.peak}: ${peak.name}`, LEFT, 8);
  pen.fillText("Place in the arena", LEFT, MAP_TOP - 10);
  pen.textAlign = "right";
  pen.fillText(bytes(peak?.live ?? 0), LEFT - 8, CURVE_TOP);
  pen.fillText("step", LEFT - 24, MAP_TOP + height + 13);
  for (const address of ticks(view.y, [1], 2)) pen.fillText(bytes(address), LEFT - 8, y(address));
  pen.textAlign = "center";
  for (const step of ticks(view.x, [1, 2, 5], 10).filter((step) => x(step + 0.5) < LEFT + width - 12)) {
    pen.fillText(step, x(step + 0.5), MAP_TOP + height + 13);
  }
  pen.textAlign = "left";
}

function drawCurve(x) {
  const y = (live) => CURVE_BOTTOM - (live / (steps[plan.peak].live || 1)) * (CURVE_BOTTOM - CURVE_TOP);
  pen.beginPath();
  pen.moveTo(x(0), CURVE_BOTTOM);
  for (const { number, live } of steps) [number, number + 1].forEach((edge) => pen.lineTo(x(edge), y(live)));
  pen.lineTo(x(steps.length), CURVE_BOTTOM);
  pen.fillStyle = colours.rule;
  pen.strokeStyle = colours.faint;
  pen.fill();
  pen.stroke();
}

function drawTensors(x, y) {
  const box = (tensor) => {
    const [left, top] = [Math.max(x(tensor.first), LEFT - 2), Math.max(y(tensor.address + tensor.bytes), MAP_TOP - 2)];
    return [left, top, x(tensor.end) - left, Math.min(y(tensor.address), canvas.height) - top];
  };
  for (const tensor of placed) {
    if (tensor.last + 1 < view.x[0] || tensor.first > view.x[1]) continue;
    if (tensor.address + tensor.bytes < view.y[0] || tensor.address > view.y[1]) continue;
    const [left, top, width, height] = box(tensor);
    const gap = (size) => (size > 3 ? size - 1 : Math.max(size, 0.75));
    pen.globalAlpha = !matches || matches.has(tensor) ? 1 : 0.15;
    pen.fillStyle = colours[tensor.role];
    pen.fillRect(left, top, gap(width), gap(height));
    if (height > 12 && width > 30 && pen.measureText(tensor.name).width < width - 8) {
      pen.fillStyle = colours.ink;
      pen.fillText(tensor.name, left + 5, top + Math.min(height / 2, 10));
    }
  }
  pen.globalAlpha = 1;
  pen.strokeStyle = colours.ink;
  if (selected && selected.address !== null) {
    pen.lineWidth = 2;
    pen.strokeRect(...box(selected));
    pen.lineWidth = 1;
  }
}

function setRange(axis, start, size) {
  size = Math.min(whole[axis], Math.max(size, axis === "x" ? 4 : 64));
  start = Math.max(0, Math.min(start, whole[axis] - size));
  view[axis] = [start, start + size];
  requestDraw();
}

function zoom(axis, around, factor) {
  setRange(axis, around - (around - view[axis][0]) * factor, length(view[axis]) * factor);
}

function pointed({ offsetX, offsetY }) {
  const x = view.x[0] + ((offsetX - LEFT) / mapWidth()) * length(view.x);
  const y = view.y[0] + (1 - (offsetY - MAP_TOP) / mapHeight()) * length(view.y);
  const covers = (it) => it.first <= x && x < it.end && it.address <= y && y < it.address + it.bytes;
  const isOnMap = offsetX >= LEFT && offsetY >= MAP_TOP && y >= view.y[0];
  return { x, y, tensor: isOnMap ? placed.findLast(covers) : undefined, step: offsetX >= LEFT ? steps[Math.floor(x)] : undefined };
}

canvas.addEventListener("wheel", (event) => {
  event.preventDefault();
  const [{ x, y }, factor] = [pointed(event), Math.exp((event.deltaY || event.deltaX) / 400)];
  zoom("x", x, factor);
  if (!event.shiftKey && event.offsetY >= MAP_TOP) zoom("y", y, factor);
});

let dragged = 0;
canvas.onpointerdown = (event) => {
  dragged = 0;
  canvas.setPointerCapture(event.pointerId);
};
canvas.onpointermove = (event) => {
  if (event.buttons) {
    dragged += Math.abs(event.movementX) + Math.abs(event.movementY);
    setRange("x", view.x[0] - (event.movementX / mapWidth()) * length(view.x), length(view.x));
    setRange("y", view.y[0] + (event.movementY / mapHeight()) * length(view.y), length(view.y));
  }
  const [{ tensor, step }, tip] = [pointed(event), byId("tip")];
  tip.hidden = Boolean(event.buttons) || !step;
  if (tip.hidden) return;
  const about = tensor ? `${tensor.name}\n${tensor.type}, ${bytes(tensor.bytes)}, ${tensor.role}\n` : "";
  tip.textContent = `${about}step ${step.number}: ${step.name}, ${bytes(step.live)} live`;
  Object.assign(tip.style, { left: `${event.clientX + 14}px`, top: `${event.clientY + 14}px` });
};
canvas.onpointerleave = () => (byId("tip").hidden = true);
canvas.onclick = (event) => dragged < 5 && select(pointed(event).tensor ?? null);

const zoomCentre = (factor) => ["x", "y"].forEach((axis) => zoom(axis, view[axis][0] + length(view[axis]) / 2, factor));
byId("zoom-in").onclick = () => zoomCentre(0.5);
byId("zoom-out").onclick = () => zoomCentre(2);
byId("zoom-all").onclick = () => ["x", "y"].forEach((axis) => setRange(axis, 0, whole[axis]));

// The side panel: one tensor, the search's matches, or what is live at the peak.

function reveal(tensor) {
  if (tensor.address !== null) {
    const lifetime = tensor.last + 1 - tensor.first;
    const [across, up] = [Math.max(3 * lifetime, 60), 12 * tensor.bytes];
    setRange("x", tensor.first + (lifetime - across) / 2, across);
    setRange("y", tensor.address + (tensor.bytes - up) / 2, up);
  }
  select(tensor);
}

function row(tensor, name = tensor.name, note = bytes(tensor.bytes)) {
  const [left, right] = [element("span", { className: "name" }, name), element("span", { className: "note" }, note)];
  return element("button", { className: "row", onclick: () => reveal(tensor) }, swatch(tensor.role), left, right);
}

function list(title, found) {
  const total = found.reduce((sum, tensor) => sum + tensor.bytes, 0);
  const cut = found.length > LISTED ? `; the largest ${LISTED} are listed` : "";
  const largest = found.toSorted((a, b) => b.bytes - a.bytes).slice(0, LISTED);
  return [element("h2", {}, title), element("p", {}, `${found.length} tensors, ${bytes(total)}${cut}`), ...largest.map((it) => row(it))];
}

function describe(tensor) {
  const heading = (text) => element("h3", {}, text);
  const stepRow = (step) => row(tensors[step.writes[0]] ?? tensor, step.name, `step ${step.number}`);
  const place = `buffer ${tensor.buffer} at ${bytes(tensor.offset)}`;
  const life = tensor.address === null ? "resident" : `live from step ${tensor.first} to ${tensor.last}`;
  const [operands, shader] = [new Set(tensor.writers.flatMap((step) => step.reads)), plan.shaders[tensor.writers[0]?.shader]];
  const section = (title, rows) => (rows.length ? [heading(title), ...rows] : []);
  return [
    element("h2", {}, tensor.name),
    element("p", {}, swatch(tensor.role), `${tensor.role === "saved" ? "saved for backward" : tensor.role}, ${tensor.type}, ${bytes(tensor.bytes)}`),
    element("p", {}, `${place}, ${life}`),
    ...section("Written by", tensor.writers.map(stepRow)),
    ...section("From", [...operands].map((id) => row(tensors[id]))),
    ...section("Read by", tensor.readers.map(stepRow)),
    ...section("The kernel's WGSL", shader ? [element("pre", {}, shader)] : []),
  ];
}

function select(tensor) {
  selected = tensor;
  const overview = () => (matches ? list("Matches", [...matches]) : list("Live at the peak", plan.atPeak.map((id) => tensors[id])));
  byId("details").replaceChildren(...(tensor ? describe(tensor) : overview()));
  byId("details").scrollTop = 0;
  requestDraw();
}

function search() {
  const query = byId("search").value.trim().toLowerCase();
  const has = (text) => text.toLowerCase().includes(query);
  const isMatch = (it) => [it.name, it.role, it.type].some(has) || it.writers.some((step) => has(step.name));
  matches = query ? new Set(placed.filter(isMatch)) : null;
  for (const layer of layers) layer.row.hidden = !has(layer.name) && !layer.written.some((it) => matches.has(it));
  select(null);
}
byId("search").oninput = search;
document.addEventListener("keydown", (event) => {
  if (event.key === "Escape") select(null);
});

// The table of layers.

const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const layers = [...Map.groupBy(steps.filter((step) => step.shader !== null), (step) => step.name)].map(([name, own]) => {
  const touched = (ids) => [...new Set(ids)].map((id) => tensors[id]);
  const written = touched(own.flatMap((step) => step.writes)).filter((it) => it.address !== null);
  const resident = touched(own.flatMap((step) => step.reads)).filter((it) => it.address === null);
  const figures = [own[0].number, own.length, sum(written, (it) => it.bytes), sum(resident, (it) => it.bytes)];
  return { name, written, values: [name, ...figures, Math.max(...own.map((step) => step.live)), sum(own, (step) => step.flops)] };
});
const COLUMNS = [["Layer", String], ["First step", String], ["Kernels", String], ["Arena bytes written", bytes], ["Resident bytes read", bytes], ["Live bytes", bytes], ["FLOPs", flops]];

for (const layer of layers) {
  const onclick = () => {
    byId("search").value = layer.name;
    search();
    scrollTo({ top: 0 });
  };
  layer.row = element("tr", { onclick }, ...layer.values.map((value, column) => element("td", {}, COLUMNS[column][1](value))));
}

function sortBy(column) {
  const headers = [...byId("layers").tHead.rows[0].cells];
  const sorted = headers[column].ariaSort;
  const isDescending = sorted ? sorted === "ascending" : column > 1;
  headers.forEach((header, index) => (header.ariaSort = index !== column ? null : isDescending ? "descending" : "ascending"));
  const order = (a, b) => (column ? a - b : a.localeCompare(b, "en", { numeric: true }));
  layers.sort((a, b) => order(a.values[column], b.values[column]) * (isDescending ? -1 : 1));
  byId("layers").tBodies[0].replaceChildren(...layers.map((layer) => layer.row));
}

// The page around them.

document.title = `${plan.title}: memory plan`;
byId("title").textContent = plan.title;
byId("subtitle").textContent = plan.subtitle;
const totals = {
  Total: plan.total,
  Weights: plan.weights,
  Optimiser: plan.optimizer,
  Cache: plan.cache,
  Arena: plan.arena,
  "Its lower bound": plan.bound,
  "If nothing were freed": sum(placed, (it) => it.bytes),
  Staging: plan.staging,
};
for (const [name, value] of Object.entries(totals).filter(([, value]) => value)) {
  byId("totals").append(element("div", {}, element("dt", {}, name), element("dd", {}, bytes(value))));
}
byId("legend").append(...ROLES.filter((role) => placed.some((it) => it.role === role)).map((role) => element("span", {}, swatch(role), role)));
byId("layers").tHead.append(element("tr", {}, ...COLUMNS.map(([name], column) => element("th", {}, element("button", { onclick: () => sortBy(column) }, name)))));

const darkSystem = matchMedia("(prefers-color-scheme: dark)");
darkSystem.onchange = readColours;
byId("theme").onclick = () => {
  const style = document.documentElement.style;
  style.colorScheme = (style.colorScheme ? style.colorScheme === "dark" : darkSystem.matches) ? "light" : "dark";
  readColours();
};
new ResizeObserver(requestDraw).observe(canvas);
readColours();
sortBy(1);
select(null);
