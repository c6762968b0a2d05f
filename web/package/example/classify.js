// `index.html?model=URL` starts with that model. Names and labels reach the page only as `textContent`.

import { load } from "../tenure.js";

const SHOWN = 5;
const element = (id) => document.getElementById(id);
const show = (id, text) => (element(id).textContent = text);
const size = (bytes) =>
  bytes < 2 ** 20 ? `${(bytes / 2 ** 10).toFixed(1)} KiB` : `${(bytes / 2 ** 20).toFixed(1)} MiB`;

let model, photo;
// A newer choice ends the work on the one before.
let [loading, classifying] = [new AbortController(), new AbortController()];

async function useModel(source) {
  loading.abort();
  const { signal } = (loading = new AbortController());
  const [name, progress] = [source.name ?? source, element("progress")];
  model?.destroy();
  model = undefined;
  classify();
  show("model-status", `Loading ${name}`);
  show("model-error", "");
  progress.removeAttribute("value");
  progress.hidden = false;
  try {
    model = await classifier(source, { signal, onProgress: ({ loaded, total }) => (progress.value = loaded / total) });
    const onHost = model.hostBytes > 0 ? `, and ${size(model.hostBytes)} in the page` : "";
    show("model-status", `${name}. Planned memory: ${size(model.totalBytes)} on the GPU${onHost}.`);
    classify();
  } catch (error) {
    if (signal.aborted) return;
    show("model-status", "");
    show("model-error", `${name}: ${error.message}`);
  }
  progress.hidden = true;
}

async function classifier(source, options) {
  const loaded = await load(source, options);
  if (loaded.labels) return loaded;
  loaded.destroy();
  throw new Error(
    "it classifies no photos; compile a classifier, with --resize, --mean and --std if it is an ONNX file",
  );
}

function usePhoto(file) {
  photo = file;
  const preview = element("preview");
  URL.revokeObjectURL(preview.src);
  Object.assign(preview, { src: URL.createObjectURL(file), alt: file.name, hidden: true });
  classify();
}

async function classify() {
  classifying.abort();
  const { signal } = (classifying = new AbortController());
  element("classes").replaceChildren();
  show("photo-error", "");
  if (!photo) return;
  if (!model) return show("photo-status", `${photo.name} waits for a model`);
  show("photo-status", `Classifying ${photo.name}`);
  try {
    const input = await model.prepare(photo);
    signal.throwIfAborted();
    const start = performance.now();
    const outputs = await model.run({ [model.inputs[0].name]: input }, { signal });
    signal.throwIfAborted();
    show("photo-status", `${photo.name}, in ${Math.round(performance.now() - start)} ms`);
    element("classes").replaceChildren(...likeliest(outputs[model.outputs[0]].data).map(row));
  } catch (error) {
    if (signal.aborted) return;
    show("photo-status", "");
    show("photo-error", error.message);
  }
}

function likeliest(scores) {
  const classes = probabilities([...scores]).map((share, index) => ({ label: model.labels[index], share }));
  return classes.sort((a, b) => b.share - a.share).slice(0, SHOWN);
}

/** The softmax, unless the model has taken it already. */
function probabilities(scores) {
  const sum = (values) => values.reduce((total, value) => total + value);
  if (scores.every((score) => score >= 0) && Math.abs(sum(scores) - 1) < 1e-3) return scores;
  const largest = scores.reduce((a, b) => Math.max(a, b));
  const weights = scores.map((score) => Math.exp(score - largest));
  const total = sum(weights);
  return weights.map((weight) => weight / total);
}

function row({ label, share }) {
  const item = element("class").content.cloneNode(true);
  item.querySelector(".label").textContent = label;
  item.querySelector(".share").textContent = `${(100 * share).toFixed(1)}%`;
  item.querySelector("meter").value = share || 0;
  return item;
}

for (const [id, use] of Object.entries({ model: useModel, photo: usePhoto })) {
  element(id).addEventListener("change", ({ target }) => {
    if (target.files[0]) use(target.files[0]);
    // So that the same file can be chosen again.
    target.value = "";
  });
}
element("preview").addEventListener("load", ({ target }) => (target.hidden = false));
addEventListener("dragover", (event) => {
  event.preventDefault();
  document.body.classList.add("dragging");
});
addEventListener("dragleave", () => document.body.classList.remove("dragging"));
addEventListener("drop", (event) => {
  event.preventDefault();
  document.body.classList.remove("dragging");
  for (const file of event.dataTransfer.files) (/\.tenure$/i.test(file.name) ? useModel : usePhoto)(file);
});

const given = new URLSearchParams(location.search).get("model");
if (given) useModel(given);
else show("model-status", "Make one with: tenure compile resnet18 -o resnet18.tenure");
