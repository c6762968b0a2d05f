// The map under a mouse, fingers and keys.

// In pixels: how far a press may move and still be a click, and how far from a box it may land.
const [SLOP, MOUSE_REACH, FINGER_REACH] = [8, 3, 14];
// In milliseconds.
const SCROLL_PAUSE = 500;
const pressed = new Map();
let travelled = 0;

function pixelOf({ clientX, clientY }) {
  const { left, top } = canvas.getBoundingClientRect();
  return { x: clientX - left, y: clientY - top };
}

function placeAt(pixel) {
  const size = mapSize();
  return {
    x: view.x[0] + clamp((pixel.x - LEFT) / size.x, 0, 1) * length(view.x),
    y: view.y[1] - clamp((pixel.y - MAP_TOP) / size.y, 0, 1) * length(view.y),
  };
}

function pointedAt(event) {
  const [pixel, { x, y }] = [pixelOf(event), scales()];
  if (pixel.x < LEFT) return {};
  const step = steps[Math.floor(placeAt(pixel).x)];
  if (pixel.y < MAP_TOP) return { step };
  const beyond = (at, low, high) => Math.max(low - at, at - high, 0);
  const distance = (box) => Math.hypot(beyond(pixel.x, x(box.x[0]), x(box.x[1])), beyond(pixel.y, y(box.y[1]), y(box.y[0])));
  const nearest = (among) => {
    let [found, least] = [undefined, event.pointerType === "touch" ? FINGER_REACH : MOUSE_REACH];
    for (const box of among.filter(isInView)) {
      if (distance(box) < least) [found, least] = [box.tensor, distance(box)];
    }
    return found;
  };
  // A mark is drawn larger than a box that is too thin to hit.
  const isThin = (box) => x(box.x[1]) - x(box.x[0]) < LEAST_MARK || y(box.y[0]) - y(box.y[1]) < LEAST_MARK;
  return { step, isOnBoxes: true, tensor: nearest(marks?.boxes.filter(isThin) ?? []) ?? nearest(boxes) };
}

function pan(across, down) {
  const size = mapSize();
  setRange("x", view.x[0] - (across / size.x) * length(view.x), length(view.x));
  setRange("y", view.y[0] + (down / size.y) * length(view.y), length(view.y));
}

// Around the selected step and the largest mark in view, or else the middle.
function zoomBy(factor) {
  const middle = (axis, range) => (Math.max(range[0], view[axis][0]) + Math.min(range[1], view[axis][1])) / 2;
  const largest = marks?.boxes.filter(isInView).toSorted((a, b) => b.tensor.bytes - a.tensor.bytes)[0];
  const step = marks?.steps.find((it) => overlaps(it.x, view.x))?.x;
  const kept = { x: (selection().step && step) ?? largest?.x ?? step ?? view.x, y: largest?.y ?? view.y };
  for (const axis of "xy") zoom(axis, middle(axis, kept[axis]), factor);
}

function grip() {
  const [first, second = first] = pressed.values();
  return { x: (first.x + second.x) / 2, y: (first.y + second.y) / 2, spread: Math.hypot(first.x - second.x, first.y - second.y) };
}

function drag(event) {
  const before = grip();
  pressed.set(event.pointerId, pixelOf(event));
  const after = grip();
  travelled += Math.hypot(after.x - before.x, after.y - before.y) + Math.abs(after.spread - before.spread);
  pan(after.x - before.x, after.y - before.y);
  const place = placeAt(after);
  if (before.spread && after.spread) for (const axis of "xy") zoom(axis, place[axis], before.spread / after.spread);
}

function showTip(event) {
  const [{ tensor, step }, tip] = [pointedAt(event), byId("tip")];
  tip.hidden = !step;
  if (!step) return;
  const about = tensor ? `${tensor.name}\n${tensor.type}, ${bytes(tensor.bytes)}, ${tensor.kind}\n` : "";
  tip.textContent = `${about}step ${step.number}: ${step.name}, ${bytes(step.live)} live`;
  const left = event.clientX + (event.clientX < innerWidth / 2 ? 14 : -14 - tip.offsetWidth);
  Object.assign(tip.style, { left: `${left}px`, top: `${event.clientY + 14}px` });
}

function goToStep(change) {
  const from = selection().step?.number;
  const step = steps[from === undefined ? plan.peak : from + change];
  if (!step) return;
  if (!overlaps(step.x, view.x)) setRange("x", step.number - length(view.x) / 2, length(view.x));
  select({ step });
}

const MAP_KEYS = {
  ArrowLeft: () => pan(mapSize().x / 8, 0),
  ArrowRight: () => pan(-mapSize().x / 8, 0),
  ArrowUp: () => pan(0, mapSize().y / 8),
  ArrowDown: () => pan(0, -mapSize().y / 8),
  "+": () => zoomBy(0.5),
  "=": () => zoomBy(0.5),
  "-": () => zoomBy(2),
  0: showAll,
  ",": () => goToStep(-1),
  ".": () => goToStep(1),
};

function listenToMap() {
  let scrolledAt = -Infinity;
  document.onwheel = (event) => {
    if (event.target !== canvas) scrolledAt = event.timeStamp;
  };
  canvas.onwheel = (event) => {
    // The page was being scrolled, and the map has only come under the pointer.
    if (event.timeStamp - scrolledAt < SCROLL_PAUSE) {
      scrolledAt = event.timeStamp;
      return;
    }
    const [pixel, turn] = [pixelOf(event), event.deltaY || event.deltaX];
    const axes = event.shiftKey || pixel.y < MAP_TOP ? ["x"] : ["x", "y"];
    // With nothing left to zoom out of, the wheel scrolls the page.
    if (turn > 0 && axes.every((axis) => length(view[axis]) === whole[axis])) return;
    event.preventDefault();
    const place = placeAt(pixel);
    for (const axis of axes) zoom(axis, place[axis], Math.exp(turn / 400));
  };
  canvas.onpointerdown = (event) => {
    if (!pressed.size) travelled = 0;
    pressed.set(event.pointerId, pixelOf(event));
    canvas.setPointerCapture(event.pointerId);
    byId("tip").hidden = true;
  };
  canvas.onpointermove = (event) => (pressed.has(event.pointerId) ? drag(event) : showTip(event));
  canvas.onlostpointercapture = (event) => pressed.delete(event.pointerId);
  canvas.onpointerleave = () => (byId("tip").hidden = true);
  canvas.onclick = (event) => {
    const { tensor, step, isOnBoxes } = pointedAt(event);
    if (travelled < SLOP) select(tensor ? { tensor } : step && !isOnBoxes ? { step } : {});
  };
  canvas.onkeydown = handling(MAP_KEYS);
  byId("zoom-in").onclick = () => zoomBy(0.5);
  byId("zoom-out").onclick = () => zoomBy(2);
  byId("zoom-all").onclick = showAll;
}
