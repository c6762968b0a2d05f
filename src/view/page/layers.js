// The layers, as a tree that folds.

// Levels are unfolded at first while there are no more rows than this.
const ROWS_AT_FIRST = 40;
const ROWS_IN_PAGE = 10;
const COLUMNS = [
  ["peak_bytes", "At the peak", bytes, "Its tensors' bytes in the arena, in the step in which the arena is fullest. The top rows add up to the peak."],
  ["most_bytes", "At most", bytes, "The most that its tensors take of the arena in any one step."],
  ["weight_bytes", "Weights", bytes, "Its weights that stay on the device."],
  ["optimizer_bytes", "Optimiser", bytes, "The optimiser's state for them, where that stays on the device."],
  ["cache_bytes", "Cache", bytes, "Its keys and values."],
  ["host_bytes", "On the host", bytes, "Its weights and their state that stay on the host, and are uploaded for each use."],
  ["transferred_bytes", "Moved", bytes, "What its steps move between the host and the device in one run."],
  ["dispatches", "Kernels", WHOLE.format, "How often one run launches a kernel for it, with every repeat."],
  ["flops", "FLOPs", flops, "Of its convolutions and matrix products, with backward and all that is recomputed."],
  ["estimated_ms", "Time", (ms) => (ms < 1 ? `${ms.toFixed(2)} ms` : duration(ms)), "Its share of the estimated time of a run."],
].filter(([key], position) => position === 0 || layers.some((layer) => layer[key]));

const table = byId("layers");
const topLayers = layers.filter((layer) => !layer.parent);
// A search has folds of its own, so the earlier ones come back after it.
const usualFolds = { unfolded: new Set(), isListed: () => true };
let folds = usualFolds;
let sorting = { key: null, sign: 1 };
let shownLayers = [];
// The row that Tab goes to, and the one that is selected.
let [currentLayer, selectedLayer] = [undefined, undefined];

function rowOf(layer) {
  if (layer.row) return layer.row;
  const fold = element("span", { className: "fold" });
  const name = element("div", { style: `--depth: ${layer.depth}` }, fold, element("span", {}, ...breakable(layer.label)));
  const cells = COLUMNS.map(([key, , format]) => element("td", {}, layer[key] ? figure(layer[key], format(layer[key])) : ""));
  cells[0].style.setProperty("--share", layer.peak_bytes / (steps[plan.peak].live || 1));
  layer.row = element("tr", { tabIndex: -1, ariaLevel: layer.depth + 1 }, element("td", { title: layer.name }, name), ...cells);
  layer.row.onfocus = () => makeCurrent(layer);
  layer.row.onclick = (event) => (event.target === fold && layer.children.length ? toggle(layer) : chooseLayer(layer));
  return layer.row;
}

function makeCurrent(layer) {
  if (currentLayer) rowOf(currentLayer).tabIndex = -1;
  currentLayer = layer;
  if (layer) rowOf(layer).tabIndex = 0;
}

function showRows() {
  const order = (a, b) => (sorting.key ? (a[sorting.key] - b[sorting.key]) * sorting.sign : 0);
  const shown = (siblings) =>
    siblings.filter(folds.isListed).sort(order).flatMap((it) => [it, ...(folds.unfolded.has(it) ? shown(it.children) : [])]);
  const hadFocus = table.tBodies[0].contains(document.activeElement);
  shownLayers = shown(topLayers);
  for (const layer of shownLayers) rowOf(layer).ariaExpanded = layer.children.some(folds.isListed) ? folds.unfolded.has(layer) : null;
  const { scrollTop } = byId("layers-frame");
  fill(table.tBodies[0], shownLayers.map(rowOf));
  byId("layers-frame").scrollTop = scrollTop;
  if (!shownLayers.includes(currentLayer)) makeCurrent(shownLayers[0]);
  if (hadFocus) rowOf(currentLayer).focus({ preventScroll: true });
}

function toggle(layer) {
  if (!folds.unfolded.delete(layer)) folds.unfolded.add(layer);
  showRows();
}

function unfold(some) {
  for (const layer of some) folds.unfolded.add(layer);
  showRows();
}

const outwards = (layer) => (layer ? [layer, ...outwards(layer.parent)] : []);

// Only these and the layers around them, or with null all.
function listOnly(found) {
  const listed = new Set(found?.flatMap(outwards));
  folds = found ? { unfolded: new Set(listed), isListed: (layer) => listed.has(layer) } : usualFolds;
  showRows();
}

function showSelectedRow(layer) {
  if (selectedLayer) rowOf(selectedLayer).ariaSelected = null;
  selectedLayer = layer;
  if (!layer) return;
  rowOf(layer).ariaSelected = true;
  if (!rowOf(layer).isConnected) unfold(outwards(layer.parent));
  if (!rowOf(layer).isConnected) return;
  makeCurrent(layer);
  // Only the table scrolls, since the page may be showing the details.
  const [frame, row] = [byId("layers-frame"), layer.row];
  frame.scrollTop = clamp(frame.scrollTop, row.offsetTop + row.offsetHeight - frame.clientHeight, row.offsetTop - table.tHead.offsetHeight);
}

function chooseLayer(layer) {
  select({ layer });
  moveToMarks();
  byId("stage").scrollIntoView({ block: "nearest" });
}

// The first press sorts from the largest, the second from the smallest. The first column is in the model's order.
function sortBy(key, heading) {
  sorting = { key, sign: key === sorting.key ? -sorting.sign : -1 };
  for (const cell of table.tHead.rows[0].cells) cell.ariaSort = null;
  if (key) heading.ariaSort = sorting.sign < 0 ? "descending" : "ascending";
  showRows();
}

function focusRow(position) {
  shownLayers[clamp(position, 0, shownLayers.length - 1)]?.row.focus();
}
const moveBy = (rows) => focusRow(shownLayers.indexOf(currentLayer) + rows);

const ROW_KEYS = {
  ArrowDown: () => moveBy(1),
  ArrowUp: () => moveBy(-1),
  PageDown: () => moveBy(ROWS_IN_PAGE),
  PageUp: () => moveBy(-ROWS_IN_PAGE),
  Home: () => focusRow(0),
  End: () => focusRow(Infinity),
  ArrowRight: () => (currentLayer.row.ariaExpanded === "true" ? moveBy(1) : unfold([currentLayer])),
  ArrowLeft: () => (currentLayer.row.ariaExpanded === "true" ? toggle(currentLayer) : currentLayer.parent?.row.focus()),
  "*": () => unfold(withInner(currentLayer)),
  Enter: () => chooseLayer(currentLayer),
  " ": () => chooseLayer(currentLayer),
};

function showLayers() {
  const heading = ([key, name, , meaning]) => {
    const cell = element("th", { title: meaning }, element("button", { onclick: () => sortBy(key, cell) }, name));
    return cell;
  };
  table.tHead.append(element("tr", {}, ...[[null, "Layer", null, "In the order of the forward pass"], ...COLUMNS].map(heading)));
  byId("columns").append(...COLUMNS.flatMap(([, name, , meaning]) => [element("dt", {}, name), element("dd", {}, meaning)]));
  table.tBodies[0].onkeydown = handling(ROW_KEYS);
  const tooDeep = (depth) => layers.filter((it) => it.depth <= depth).length > ROWS_AT_FIRST;
  const depth = [1, 2, 3, 4].find(tooDeep) ?? 5;
  unfold(layers.filter((it) => it.depth < depth - 1));
}
