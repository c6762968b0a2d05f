// What `load` gives. It is made of closures, since a class's private fields fail behind a framework's proxy.

import { TenureError } from "./error.js";
import { prepared } from "./photo.js";
import { packed, unpacked } from "./tensors.js";

export function modelOf(runtime, { preprocess, ...description }) {
  const inTurn = queueOf(runtime);
  return {
    ...description,

    async run(inputs, { outputs = description.outputs, signal } = {}) {
      if (ArrayBuffer.isView(inputs?.data ?? inputs)) {
        const example = description.inputs.map(({ name }) => `${JSON.stringify(name)}: { data, shape }`).join(", ");
        throw new TenureError("input", `inputs go by their names; give { ${example} }`);
      }
      const tensors = Object.entries(inputs ?? {}).map(([name, tensor]) => packed(name, tensor));
      const wanted = [outputs].flat();
      for (const name of wanted) checkKnown("output", name, description.outputs);
      const results = await inTurn((runner) => runner.run(tensors, wanted, () => !signal?.aborted), signal);
      return Object.fromEntries(results.map((result) => [result.name, unpacked(result)]));
    },

    async readState(name) {
      checkKnown("state", name, description.state);
      return unpacked(await inTurn((runner) => runner.readState(name)));
    },

    resetCaches: () => inTurn((runner) => runner.resetCaches()),

    async prepare(photo) {
      if (runtime.ended) throw runtime.ended;
      if (preprocess) return prepared(photo, preprocess);
      const advice = "compile it again with --resize, --mean and --std, or with --preprocess";
      throw new TenureError("input", `the model does not say how to prepare a photo; ${advice}`);
    },

    destroy: () => runtime.end(new TenureError("destroyed", "the model was destroyed; load it again")),
  };
}

/** Gives a function that makes a call after all earlier ones. One that is aborted while it waits rejects at once. */
function queueOf(runtime) {
  let last = Promise.resolve();
  return (work, signal) =>
    new Promise((resolve, reject) => {
      signal?.throwIfAborted();
      const fail = (error) => reject(signal?.aborted ? signal.reason : error);
      signal?.addEventListener("abort", fail);
      last = last.then(async () => {
        signal?.removeEventListener("abort", fail);
        if (!signal?.aborted) await runtime.call(work).then(resolve, fail);
      });
    });
}

function checkKnown(kind, name, known) {
  if (known.includes(name)) return;
  const list = known.map((other) => `\`${other}\``).join(", ") || "none";
  throw new TenureError("input", `the model has no ${kind} named \`${name}\`; it has ${list}`);
}
