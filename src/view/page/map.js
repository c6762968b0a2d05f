// The map: the live bytes above, then the transfers, and below each tensor as a box of steps by addresses.

const canvas = byId("map");
const pen = canvas.getContext("2d");
const transfers = steps.filter((step) => step.moves);
const kindsInArena = Object.keys(MEANINGS).filter((kind) => boxes.some((box) => box.tensor.kind === kind));
const [LEFT, CURVE_TOP, CURVE_BOTTOM, FOOT] = [68, 8, 64, 20];
const MAP_TOP = CURVE_BOTTOM + (transfers.length ? 30 : 14);
// The least side of a mark, in pixels, and the most that are outlined.
const [LEAST_MARK, MOST_OUTLINED] = [9, 400];

const whole = { x: Math.max(steps.length, 1), y: Math.max(plan.arena, 1) };
const closest = { x: 4, y: 64 };
const view = { x: [0, whole.x], y: [0, whole.y] };
// The boxes and steps of what is selected or found. The others are dimmed.
let marks = null;
const colours = {};
let isDrawDue = false;

const length = ([start, end]) => end - start;
const overlaps = (a, b) => a[0] < b[1] && b[0] < a[1];
const isInView = (box) => overlaps(box.x, view.x) && overlaps(box.y, view.y);
const mapSize = () => ({ x: canvas.clientWidth - LEFT - 1, y: canvas.clientHeight - MAP_TOP - FOOT });

// From steps and addresses to pixels.
function scales() {
  const size = mapSize();
  return {
    x: (step) => LEFT + ((step - view.x[0]) / length(view.x)) * size.x,
    y: (address) => MAP_TOP + (1 - (address - view.y[0]) / length(view.y)) * size.y,
  };
}

const allowedSize = (axis, size) => clamp(size, closest[axis], whole[axis]);

function setRange(axis, start, size) {
  size = allowedSize(axis, size);
  start = clamp(start, 0, whole[axis] - size);
  view[axis] = [start, start + size];
  requestDraw();
}

// What is at `around` stays where it is.
function zoom(axis, around, factor) {
  const size = allowedSize(axis, length(view[axis]) * factor);
  setRange(axis, around - ((around - view[axis][0]) * size) / length(view[axis]), size);
}

function showAll() {
  for (const axis of "xy") setRange(axis, 0, whole[axis]);
}

function moveToMarks() {
  const around = (ranges) => ranges.reduce((a, b) => [Math.min(a[0], b[0]), Math.max(a[1], b[1])]);
  const frame = (axis, range, least) => {
    const size = Math.max(1.2 * length(range), least);
    setRange(axis, range[0] + (length(range) - size) / 2, size);
  };
  const across = [...marks.boxes, ...marks.steps].map((it) => it.x);
  if (across.length) frame("x", around(across), 40);
  const up = marks.boxes.length ? around(marks.boxes.map((box) => box.y)) : [0, whole.y];
  frame("y", up, Math.min(whole.y / 8, 40 * length(up)));
}

function requestDraw() {
  if (!isDrawDue) requestAnimationFrame(draw);
  isDrawDue = true;
}

function readColours() {
  const probe = byId("range");
  for (const name of [...kindsInArena, "panel", "rule", "ink", "faint", "mark", "upload", "download"]) {
    probe.style.color = colourOf(name);
    colours[name] = getComputedStyle(probe).color;
  }
  probe.style.color = "";
  requestDraw();
}

// At most about `count` round numbers of the range, for a base of 2 or 10.
function ticks([start, end], base, count) {
  const least = Math.max(1, (end - start) / count);
  const unit = base ** Math.floor(Math.log(least) / Math.log(base));
  const gap = unit * [1, 2, 5, 10].find((factor) => factor * unit >= least * (1 - 1e-9));
  const first = Math.ceil(start / gap);
  return Array.from({ length: Math.floor(end / gap) - first + 1 }, (_, index) => (first + index) * gap);
}

function draw() {
  isDrawDue = false;
  const [{ x, y }, size] = [scales(), mapSize()];
  canvas.width = canvas.clientWidth * devicePixelRatio;
  canvas.height = canvas.clientHeight * devicePixelRatio;
  canvas.classList.toggle("zoomed", length(view.y) < whole.y);
  byId("range").textContent = `steps ${Math.floor(view.x[0])} to ${Math.ceil(view.x[1]) - 1}, ${bytes(length(view.y))} from ${bytes(view.y[0])}`;
  pen.scale(devicePixelRatio, devicePixelRatio);
  pen.font = "11px system-ui, sans-serif";
  pen.textBaseline = "middle";
  drawAxes(x, y, size);

  pen.beginPath();
  pen.rect(LEFT, 0, size.x, MAP_TOP + size.y);
  pen.clip();
  const shown = steps.slice(Math.floor(view.x[0]), Math.ceil(view.x[1]));
  drawLiveBytes(x, shown);
  drawBars(x, shown.filter((step) => step.moves > 0), "upload", CURVE_BOTTOM + 11, 7);
  drawBars(x, shown.filter((step) => step.moves < 0), "download", CURVE_BOTTOM + 19, 7);
  drawBars(x, marks?.steps ?? [], "mark", CURVE_BOTTOM + 1, 8, 3);
  drawBoxes(x, y, size);
  pen.setLineDash([4, 3]);
  pen.strokeStyle = colours.ink;
  pen.lineWidth = 1;
  pen.beginPath();
  for (const end of [CURVE_TOP, MAP_TOP + size.y]) pen.lineTo(x(plan.peak + 0.5), end);
  pen.stroke();
}

function drawAxes(x, y, size) {
  const foot = MAP_TOP + size.y + 12;
  pen.fillStyle = colours.panel;
  pen.fillRect(LEFT, MAP_TOP, size.x, size.y);
  pen.fillStyle = colours.faint;
  pen.textAlign = "right";
  pen.fillText(bytes(steps[plan.peak]?.live ?? 0), LEFT - 6, CURVE_TOP);
  pen.fillText("live", LEFT - 6, (CURVE_TOP + CURVE_BOTTOM) / 2);
  if (transfers.length) pen.fillText("transfers", LEFT - 6, CURVE_BOTTOM + 14);
  pen.fillText("step", LEFT - 26, foot);
  // Far in, neighbours would read the same.
  const labels = new Map(ticks(view.y, 2, size.y / 36).toReversed().map((address) => [bytes(address), address]));
  for (const [label, address] of labels) pen.fillText(label, LEFT - 6, y(address));
  pen.textAlign = "center";
  for (const step of ticks(view.x, 10, size.x / 70)) {
    if (x(step + 0.5) < LEFT + size.x - 16) pen.fillText(step, x(step + 0.5), foot);
  }
  pen.textAlign = "left";
}

// Where steps share a pixel, it shows the most of them.
function drawLiveBytes(x, shown) {
  const heights = new Map();
  for (const { number, live } of shown) {
    const column = Math.round(x(number));
    heights.set(column, Math.max(heights.get(column) ?? 0, live));
  }
  const y = (live) => CURVE_BOTTOM - (live / (steps[plan.peak].live || 1)) * (CURVE_BOTTOM - CURVE_TOP);
  let level = CURVE_BOTTOM;
  pen.beginPath();
  for (const [column, live] of heights) {
    pen.lineTo(column, level);
    pen.lineTo(column, (level = y(live)));
  }
  for (const end of [level, CURVE_BOTTOM]) pen.lineTo(x(Math.ceil(view.x[1])), end);
  pen.fillStyle = colours.rule;
  pen.strokeStyle = colours.faint;
  pen.fill();
  pen.stroke();
}

function drawBars(x, barred, colour, top, height, least = 1) {
  const width = Math.max(x(1) - x(0), least);
  pen.fillStyle = colours[colour];
  for (const left of new Set(barred.map((step) => Math.round(x(step.number + 0.5) - width / 2)))) pen.fillRect(left, top, width, height);
}

function drawBoxes(x, y, size) {
  const rectangle = (box) => {
    const [left, right] = box.x.map((step) => clamp(x(step), LEFT, LEFT + size.x));
    const [bottom, top] = box.y.map((address) => clamp(y(address), MAP_TOP, MAP_TOP + size.y));
    return [left, top, right - left, bottom - top];
  };
  const paint = (box, least) => {
    const [left, top, width, height] = rectangle(box);
    const gapped = (side) => (side > 4 ? side - 1 : Math.max(side, least));
    pen.fillStyle = colours[box.tensor.kind];
    pen.fillRect(left, top, gapped(width), gapped(height));
    if (height > 12 && width > 30 && pen.measureText(box.tensor.name).width < width - 8) {
      pen.fillStyle = colours.ink;
      pen.fillText(box.tensor.name, left + 5, top + Math.min(height / 2, 10));
    }
  };
  const outline = (box) => {
    const [left, top, width, height] = rectangle(box);
    const [across, up] = [Math.max(width, LEAST_MARK), Math.max(height, LEAST_MARK)];
    pen.strokeRect(...[left + (width - across) / 2, top + (height - up) / 2, across, up].map(Math.round));
  };
  pen.globalAlpha = marks ? 0.25 : 1;
  for (const box of boxes.filter(isInView)) paint(box, 0.75);
  pen.globalAlpha = 1;
  const marked = marks?.boxes.filter(isInView) ?? [];
  for (const box of marked) paint(box, 3);
  pen.strokeStyle = colours.mark;
  pen.lineWidth = 2;
  if (marked.length <= MOST_OUTLINED) marked.forEach(outline);
}

function showMap() {
  const moves = [["upload", (step) => step.moves > 0], ["download", (step) => step.moves < 0]];
  const shownMoves = moves.filter(([, isOne]) => transfers.some(isOne)).map(([name]) => name);
  byId("legend").append(...[...kindsInArena, ...shownMoves].map((name) => element("span", {}, swatch(name), name)));
  const peak = steps[plan.peak];
  if (peak) byId("peak").append("The dashed line is the peak: ", figure(peak.live), ` live at step ${peak.number}, `, ...breakable(peak.name));
  new ResizeObserver(requestDraw).observe(canvas);
  readColours();
}
