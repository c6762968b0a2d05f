// `tenure.d.ts` describes all that is exported here.

import { Download } from "./download.js";
import { TenureError } from "./error.js";
import { Gpu } from "./gpu.js";
import { prepared } from "./photo.js";
import { Runtime, wasmModule } from "./runtime.js";
import { packed, unpacked } from "./tensors.js";

export { TenureError };

export async function load(source, { device, onProgress, signal, wasm } = {}) {
  signal?.throwIfAborted();
  const [module, download] = [wasmModule(wasm), new Download(source, { onProgress, signal })];
  let runtime;
  try {
    runtime = new Runtime(await Gpu.open(device));
    const description = await runtime.open(await module, download);
    signal?.throwIfAborted();
    return new Model(runtime, description);
  } catch (error) {
    runtime?.end(error);
    throw signal?.aborted ? signal.reason : (download.failure ?? error);
  } finally {
    download.close();
  }
}

class Model {
  #runtime;
  #preprocess;
  #lastCall = Promise.resolve();

  constructor(runtime, { preprocess, ...description }) {
    this.#runtime = runtime;
    this.#preprocess = preprocess;
    Object.assign(this, description);
  }

  async run(inputs, { outputs = this.outputs, signal } = {}) {
    const tensors = Object.entries(inputs ?? {}).map(([name, tensor]) => packed(name, tensor));
    const wanted = [outputs].flat();
    for (const name of wanted) checkKnown("output", name, this.outputs);
    const results = await this.#inTurn(signal, (runner) => runner.run(tensors, wanted, () => !signal?.aborted));
    return Object.fromEntries(results.map((result) => [result.name, unpacked(result)]));
  }

  async readState(name) {
    checkKnown("state", name, this.state);
    return unpacked(await this.#inTurn(undefined, (runner) => runner.readState(name)));
  }

  resetCaches() {
    return this.#inTurn(undefined, (runner) => runner.resetCaches());
  }

  async prepare(photo) {
    if (!this.#preprocess) {
      const advice = "compile it again with --resize, --mean and --std, or with --preprocess";
      throw new TenureError("input", `the model does not say how to prepare a photo; ${advice}`);
    }
    return prepared(photo, this.#preprocess);
  }

  destroy() {
    this.#runtime.end(new TenureError("destroyed", "the model was destroyed; load it again"));
  }

  #inTurn(signal, work) {
    const call = this.#lastCall.then(() => {
      signal?.throwIfAborted();
      return this.#runtime.call(work).catch((error) => {
        throw signal?.aborted ? signal.reason : error;
      });
    });
    // The queue keeps neither a result nor a failure.
    const forget = () => {};
    this.#lastCall = call.then(forget, forget);
    return call;
  }
}

function checkKnown(kind, name, known) {
  if (known.includes(name)) return;
  const list = known.map((other) => `\`${other}\``).join(", ") || "none";
  throw new TenureError("input", `the model has no ${kind} named \`${name}\`; it has ${list}`);
}
