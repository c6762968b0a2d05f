"use strict";
// The plan, with its numbers turned into links, and how figures and names are written.

const byId = (id) => document.getElementById(id);
const plan = JSON.parse(byId("plan").textContent);
const { summary, layers, tensors, steps } = plan;

for (const layer of layers) {
  const parent = layers[layer.parent];
  const label = parent ? layer.name.slice(parent.name.length + 1) || layer.name : layer.name;
  Object.assign(layer, { parent, label, depth: parent ? parent.depth + 1 : 0, children: [], tensors: [], steps: [] });
  parent?.children.push(layer);
}
for (const tensor of tensors) {
  Object.assign(tensor, { layer: layers[tensor.layer], writers: [], readers: [], boxes: [] });
  tensor.layer.tensors.push(tensor);
}
steps.forEach((step, number) => {
  const linked = (ids) => [...new Set(ids)].map((id) => tensors[id]);
  Object.assign(step, { number, x: [number, number + 1], layer: layers[step.layer], reads: linked(step.reads), writes: linked(step.writes) });
  step.layer.steps.push(step);
  for (const tensor of step.reads) tensor.readers.push(step);
  for (const tensor of step.writes) tensor.writers.push(step);
});
// A box is a tensor's bytes of the arena, over steps in which it holds them.
const boxes = plan.tenures.map(([id, start, end]) => {
  const tensor = tensors[id];
  const box = { tensor, x: [start, end], y: [tensor.address, tensor.address + tensor.bytes] };
  tensor.boxes.push(box);
  return box;
});

const withInner = (layer) => [layer, ...layer.children.flatMap(withInner)];
const liveAt = (step) => boxes.filter(({ x }) => x[0] <= step && step < x[1]).map((box) => box.tensor);
const clamp = (value, least, most) => Math.min(most, Math.max(least, value));

// Strings become text nodes, so a name is never markup.
function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

// Arguments are limited in number, and rows are not.
function fill(parent, children) {
  parent.replaceChildren();
  for (const child of children) parent.append(child);
}

// These round as the terminal does.
const decimals = (count) =>
  new Intl.NumberFormat("en", { minimumFractionDigits: count, maximumFractionDigits: count, roundingMode: "halfEven" });
const [WHOLE, TENTHS] = [decimals(0), decimals(1)];

function scaled(value, base, units) {
  const power = units.findLastIndex((_, power) => power === 0 || value >= base ** power);
  return `${(power ? TENTHS : WHOLE).format(value / base ** power).replace(",", "")} ${units[power]}`.trim();
}
const bytes = (value) => scaled(value, 1024, ["B", "KiB", "MiB", "GiB", "TiB", "PiB"]);
const flops = (value) => scaled(value, 1000, ["", "k", "M", "G", "T", "P"]);
const duration = (ms) => (ms >= 1000 ? `${TENTHS.format(ms / 1000)} s` : `${(ms < 10 ? TENTHS : WHOLE).format(ms)} ms`);
const counted = (count, noun) => `${WHOLE.format(count)} ${noun}${count === 1 ? "" : "s"}`;

// A rounded figure, with the exact one behind it.
const figure = (value, text = bytes(value)) => element("data", { value, title: value.toLocaleString("en") }, text);
const colourOf = (kind) => `var(--${kind.replace(" ", "-")})`;
const swatch = (kind) => element("span", { className: "swatch", style: `background: ${colourOf(kind)}` });
// A long name breaks after its dots.
const breakable = (name) => (name.length > 500 ? [name] : name.split(/(?<=[./])/).flatMap((part) => [part, element("wbr")]));
// The terminal puts names in backticks.
const sentence = (text) => text.split("`").map((part, position) => (position % 2 ? element("code", {}, part) : part));

// A listener that does what `actions` has for a key, and leaves the browser's shortcuts alone.
const handling = (actions) => (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey || !Object.hasOwn(actions, event.key)) return;
  event.preventDefault();
  actions[event.key]();
};
