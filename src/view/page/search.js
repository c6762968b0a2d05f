// Finds tensors by name, layer, role, home and shape. All words of a query must match.

// What else people call them.
const SYNONYMS = {
  weight: "weights parameters",
  "streamed weight": "streamed weights parameters",
  optimiser: "optimiser state optimizer",
  "streamed state": "optimiser optimizer",
  saved: "saved activations",
  gradient: "gradients",
  activation: "activations",
  input: "inputs",
  output: "outputs",
};
// As `32, 256, 56, 56`, `32x256` or `torch.Size([32, 256])`. One size is a shape only with a bracket or a comma.
const SHAPE = /(?:torch\.size)?[([]*(?<![\w.])(\d+(?:(?:\s*[,x×]\s*|\s+)\d+(?![\d.]))+|(?<=[([])\d+|\d+(?=,))\s*[,x×]?[)\]]*/g;
// The tensors that were found, or null without a query.
let matches = null;

function wordsOf(tensor) {
  const words = [tensor.name, tensor.layer.name, tensor.kind, SYNONYMS[tensor.kind], tensor.home, tensor.type];
  // With an x on both sides of each size, a shape matches whole axes only.
  return `${words.join(" ")} ${tensor.type.replace(/^.*\[|]/g, "x")}`.toLowerCase();
}

function termsOf(query) {
  const spelled = query.toLowerCase().replace(SHAPE, (_, sizes) => ` x${sizes.match(/\d+/g).join("x")}x `);
  return spelled.split(/\s+/).filter(Boolean);
}

function search() {
  const terms = termsOf(byId("search").value);
  const has = (text) => terms.every((term) => text.includes(term));
  matches = terms.length ? tensors.filter((it) => has((it.words ??= wordsOf(it)))) : null;
  const named = layers.filter((it) => has(it.name.toLowerCase()));
  byId("found").textContent = matches ? `${counted(matches.length, "tensor")} found` : "";
  listOnly(matches && [...new Set([...named, ...matches.map((it) => it.layer)])]);
  select({});
}

function listenToSearch() {
  byId("search").oninput = search;
  const toMatches = () => {
    if (marks) moveToMarks();
    panelRows()[0]?.focus();
  };
  byId("search").onkeydown = handling({ Enter: toMatches, ArrowDown: () => moveBy(0) });
}
