// The side panel: a layer, a tensor, a step, the search's matches, or what is live at the peak.

const LISTED = 100;
const HOMES = { arena: "in the arena", resident: "resident on the device", host: "on the host" };
// What has been selected, each from the panel of the one before.
let trail = [];

const selection = () => trail.at(-1) ?? {};
const inOrder = (found) => found.toSorted((a, b) => a.number - b.number);
const line = (...children) => element("p", { className: "faint" }, ...children);
const title = (text) => element("h2", { tabIndex: -1 }, ...breakable(text));

// A tensor outside the arena has no box, so the steps that use it stand for it.
function marksOf(marked, ownSteps = []) {
  const uses = marked.filter((it) => it.home !== "arena").flatMap((it) => [...it.writers, ...it.readers]);
  return { boxes: marked.flatMap((it) => it.boxes), steps: ownSteps.length ? ownSteps : uses };
}

function link(target, name, note, { before = "", below = "" } = {}) {
  const text = element("span", { className: "name" }, element("span", {}, ...breakable(name)), element("small", {}, below));
  return element("button", { className: "row", onclick: () => follow(target) }, before, text, element("span", { className: "note" }, note));
}

function tensorRow(tensor) {
  const below = `${tensor.kind}, ${tensor.type}${tensor.home === "arena" ? "" : `, ${HOMES[tensor.home]}`}`;
  return link({ tensor }, tensor.name, figure(tensor.bytes), { before: swatch(tensor.kind), below });
}
const stepRow = (step) => link({ step }, step.name, `step ${step.number}`);
const layerRow = (layer) => link({ layer }, layer.name, "layer");

// A long list grows on request.
function listed(items, row) {
  if (items.length <= LISTED) return items.map(row);
  const more = element("button", { className: "more" }, `Show more of the other ${WHOLE.format(items.length - LISTED)}`);
  more.onclick = () => {
    const rest = listed(items.slice(LISTED), row);
    more.replaceWith(...rest);
    rest[0].focus();
  };
  return [...items.slice(0, LISTED).map(row), more];
}
const section = (heading, items, row) => (items.length ? [element("h3", {}, heading), ...listed(items, row)] : []);
const largestFirst = (found) => found.toSorted((a, b) => b.bytes - a.bytes);

function byHome(found) {
  const ofHome = ([home, words]) => {
    const own = found.filter((it) => it.home === home);
    return section(`${counted(own.length, "tensor")} ${words}`, largestFirst(own), tensorRow);
  };
  return Object.entries(HOMES).flatMap(ofHome);
}

function liveList(step) {
  const live = liveAt(step.number);
  return section(`${counted(live.length, "tensor")} live in the arena, ${bytes(step.live)}`, largestFirst(live), tensorRow);
}

function wgsl(step) {
  if (step?.shader === undefined) return [];
  const indented = (text) => element("span", { style: `--indent: ${Math.max(text.search(/\S/), 0) / 2}ch` }, `${text.trim()}\n`);
  const code = element("pre");
  fill(code, plan.shaders[step.shader].split("\n").map(indented));
  return [element("h3", {}, "The kernel's WGSL"), code];
}

function aboutLayer(layer) {
  const inner = withInner(layer);
  const [own, ownSteps] = [inner.flatMap((it) => it.tensors), inOrder(inner.flatMap((it) => it.steps))];
  const panel = [title(layer.name), line(`${bytes(layer.peak_bytes)} at the peak, and ${bytes(layer.most_bytes)} at most`)];
  if (!own.some((it) => it.home === "arena")) panel.push(line("It has no tensor in the arena: its kernels write those of the layers that are fused into them."));
  if (!ownSteps.length) panel.push(line("It has no step: it is computed in another layer's kernel."));
  return { panel: [...panel, ...byHome(own), ...section("Its steps", ownSteps, stepRow)], marks: marksOf(own, ownSteps) };
}

function aboutTensor(tensor) {
  const lives = tensor.boxes.map(({ x }) => `from step ${x[0]} to ${x[1] - 1}`).join(", and ");
  const place = tensor.home === "host" ? "" : `, at ${bytes(tensor.offset)} of buffer ${tensor.buffer}`;
  const operands = [...new Set(tensor.writers.flatMap((step) => step.reads))].filter((it) => it !== tensor);
  const panel = [
    title(tensor.name),
    line(swatch(tensor.kind), `${tensor.kind}, ${tensor.type}, `, figure(tensor.bytes)),
    line(`${HOMES[tensor.home]}${place}${lives && `, ${lives}`}`),
    layerRow(tensor.layer),
    ...section("Written by", tensor.writers, stepRow),
    ...section("From", operands, tensorRow),
    ...section("Read by", tensor.readers, stepRow),
    ...wgsl(tensor.writers.find((step) => step.shader !== undefined)),
  ];
  return { panel, marks: marksOf([tensor], [...tensor.writers, ...tensor.readers]) };
}

function aboutStep(step) {
  const moves = step.moves ? `, moves ${bytes(Math.abs(step.moves))} to the ${step.moves > 0 ? "device" : "host"}` : "";
  const panel = [
    title(step.name),
    line(`step ${step.number}${moves}${step.times > 1 ? `, ${counted(step.times, "time")} in each run` : ""}`),
    layerRow(step.layer),
    ...section("Reads", step.reads, tensorRow),
    ...section("Writes", step.writes, tensorRow),
    ...liveList(step),
    ...wgsl(step),
  ];
  return { panel, marks: marksOf([...step.reads, ...step.writes], [step]) };
}

function overview() {
  const cut = summary.measures.length ? " To fit, tensors may have been cut into chunks or tiles, so try fewer of a shape's sizes." : "";
  if (matches) return { panel: [title("Matches"), ...(matches.length ? byHome(matches) : [line(`No tensor matches.${cut}`)])], marks: marksOf(matches) };
  return { panel: [title("Live at the peak"), ...(steps.length ? liveList(steps[plan.peak]) : [])], marks: null };
}

function showSelection() {
  const [{ layer, tensor, step }, details] = [selection(), byId("details")];
  const about = layer ? aboutLayer(layer) : tensor ? aboutTensor(tensor) : step ? aboutStep(step) : overview();
  const hadFocus = details.contains(document.activeElement);
  const back = element("button", { id: "back", hidden: !trail.length, onclick: goBack }, "Back");
  const toMap = element("button", { id: "back-to-map", className: "if-stacked", onclick: () => byId("stage").scrollIntoView() }, "Map ↑");
  details.replaceChildren(back, toMap, ...about.panel);
  const size = tensor?.bytes ?? layer?.peak_bytes;
  byId("picked").firstChild.textContent = `${size === undefined ? "" : `${bytes(size)}${layer ? " at the peak" : ""}: `}${about.panel[0].textContent}`;
  details.scrollTop = 0;
  if (hadFocus) details.querySelector("h2").focus({ preventScroll: true });
  marks = about.marks;
  showSelectedRow(layer);
  requestDraw();
}

// The map stays where it is.
function select(target) {
  trail = Object.keys(target).length ? [target] : [];
  showSelection();
}

const panelRows = () => [...byId("details").querySelectorAll(".row")];

function follow(target) {
  trail.push({ ...target, from: { row: panelRows().indexOf(document.activeElement), view: { ...view } } });
  showSelection();
  moveToMarks();
}

function goBack() {
  const [left, hadFocus] = [trail.pop(), byId("details").contains(document.activeElement)];
  Object.assign(view, left?.from?.view);
  showSelection();
  if (hadFocus) panelRows()[left?.from?.row]?.focus();
}
