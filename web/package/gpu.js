// One model's use of a device, which is its own or the page's.

import { TenureError } from "./error.js";

/** An artifact for another target than the portable one may need more of these than a device has by default. */
const RAISED_LIMITS = ["maxBufferSize", "maxStorageBufferBindingSize", "maxStorageBuffersPerShaderStage"];

export class Gpu {
  #device;
  #isOwn;
  #buffers = [];
  #openScopes = 0;
  /** By their WGSL. */
  #pipelines = new Map();

  static async open(shared) {
    if (shared !== undefined && !(globalThis.GPUDevice && shared instanceof GPUDevice)) {
      throw new TenureError("input", `the device is ${shared}; give what requestDevice() resolves to, or leave it out`);
    }
    const gpu = new Gpu();
    gpu.#isOwn = !shared;
    gpu.#device = shared ?? (await newDevice());
    return gpu;
  }

  /** wgpu would have the browser compile one shader after another, on the thread that also draws every page. */
  async compile(shaders) {
    const compileOne = async (code) => {
      const compute = { module: this.#device.createShaderModule({ code }), entryPoint: "main" };
      this.#pipelines.set(code, await this.#device.createComputePipelineAsync({ layout: "auto", compute }));
    };
    // A shader that fails is left to the runtime, which reports it.
    this.#device.pushErrorScope("validation");
    const compiling = [...new Set(shaders)].map(compileOne);
    await Promise.allSettled([...compiling, this.#device.popErrorScope()]);
  }

  /** What the runtime takes for `navigator.gpu`. Its device knows the compiled pipelines, and what to release. */
  standIn() {
    const device = this.#device;
    const replaced = {
      createShaderModule: ({ code }) => code,
      createComputePipeline: ({ layout, compute: { module: code, entryPoint } }) =>
        this.#pipelines.get(code) ??
        device.createComputePipeline({ layout, compute: { module: device.createShaderModule({ code }), entryPoint } }),
      createBuffer: (descriptor) => {
        this.#buffers.push(device.createBuffer(descriptor));
        return this.#buffers.at(-1);
      },
      pushErrorScope: (filter) => {
        this.#openScopes++;
        device.pushErrorScope(filter);
      },
      popErrorScope: () => {
        this.#openScopes--;
        return device.popErrorScope();
      },
    };
    const get = (_, key) => replaced[key] ?? device[key]?.bind?.(device) ?? device[key];
    const adapter = { requestDevice: async () => new Proxy({}, { get }) };
    return { requestAdapter: async () => adapter };
  }

  /** Gives its memory back at once. */
  release() {
    // Only a runtime that has crashed leaves any.
    for (; this.#openScopes > 0; this.#openScopes--) this.#device.popErrorScope().catch(() => {});
    for (const buffer of this.#buffers.splice(0)) buffer.destroy();
    if (this.#isOwn) this.#device.destroy();
  }
}

async function newDevice() {
  const refuse = (message, cause) => {
    throw new TenureError("no-webgpu", message, { cause });
  };
  if (!globalThis.navigator?.gpu) {
    refuse(
      globalThis.isSecureContext === false
        ? "WebGPU is only offered to secure pages; serve this one over HTTPS, or from localhost"
        : "this browser has no WebGPU; use a recent Chrome, Edge, Firefox or Safari",
    );
  }
  const adapter = await navigator.gpu.requestAdapter({ powerPreference: "high-performance" });
  if (!adapter) refuse("WebGPU found no GPU; turn on the browser's hardware acceleration, or update the GPU's driver");
  const requiredLimits = Object.fromEntries(RAISED_LIMITS.map((name) => [name, adapter.limits[name]]));
  return adapter
    .requestDevice({ label: "tenure", requiredLimits })
    .catch((cause) => refuse(`cannot open the GPU (${cause.message}); close other pages that use it`, cause));
}
