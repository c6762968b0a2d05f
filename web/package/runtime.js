// One model's instance of the wasm module. A wasm heap never shrinks, so it is freed only with its instance.

import bindings from "./bindings.js";
import { TenureError } from "./error.js";
import wasmText from "./wasm.js";

/** The module, which all models share. */
let compiled;

async function compile() {
  const gzipped = new Blob([Uint8Array.from(atob(wasmText), (byte) => byte.charCodeAt(0))]);
  const bytes = await new Response(gzipped.stream().pipeThrough(new DecompressionStream("gzip"))).arrayBuffer();
  return WebAssembly.compile(bytes).catch((cause) => {
    const advice = "allow 'wasm-unsafe-eval' in the page's content security policy";
    throw new TenureError("unsupported", `the page may not run wasm; ${advice}`, { cause });
  });
}

export class Runtime {
  /** Why it takes no more calls. */
  ended;
  #gpu;
  #runner;
  #rejectCall;

  constructor(gpu) {
    this.#gpu = gpu;
  }

  /** Gives the model's description. */
  open(download) {
    // The runtime's futures go on in microtasks, where a trap would otherwise leave its call waiting for ever.
    const guarded = (task) => queueMicrotask(() => this.#attempt(task));
    const wasm = bindings({
      self: { Window: true, navigator: { gpu: this.#gpu.standIn() }, queueMicrotask: guarded },
      queueMicrotask: guarded,
      // wgpu would try one out.
      OffscreenCanvas: undefined,
      TenureError,
    });
    const loader = {
      read: (most) => download.read(most),
      begin: (length, shaders) => {
        download.total = length;
        return this.#gpu.compile(shaders);
      },
    };
    return this.call(async () => {
      await wasm({ module_or_path: await (compiled ??= compile()) });
      this.#runner = await wasm.open(loader);
      return JSON.parse(this.#runner.description());
    });
  }

  /** The caller waits for each call before the next. */
  call(work) {
    if (this.ended) return Promise.reject(this.ended);
    const call = new Promise((resolve, reject) => {
      this.#rejectCall = reject;
      const fail = (error) => (error instanceof TenureError ? reject(error) : this.end(crash(error)));
      this.#attempt(() => work(this.#runner).then(resolve, fail));
    });
    // It would keep the last result alive.
    return call.finally(() => (this.#rejectCall = undefined));
  }

  end(error) {
    if (this.ended) return;
    this.ended = error;
    this.#rejectCall?.(error);
    this.#gpu.release();
    this.#gpu = this.#runner = undefined;
  }

  #attempt(task) {
    try {
      if (!this.ended) task();
    } catch (error) {
      this.end(crash(error));
    }
  }
}

/** A panic throws its message. What traps instead is a failed allocation. */
function crash(cause) {
  if (cause instanceof WebAssembly.RuntimeError || cause instanceof RangeError) {
    const advice = "load the model again, and give it a smaller batch";
    return new TenureError("out-of-memory", `the page is out of memory; ${advice}`, { cause });
  }
  return new TenureError("internal", `the runtime failed, please report it: ${cause?.message ?? cause}`, { cause });
}
