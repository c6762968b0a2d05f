// `tenure.d.ts` describes all that is exported here.

import { Download } from "./download.js";
import { Gpu } from "./gpu.js";
import { modelOf } from "./model.js";
import { Runtime } from "./runtime.js";

export { TenureError } from "./error.js";

export async function load(source, { device, onProgress, signal = source?.signal } = {}) {
  signal?.throwIfAborted();
  const download = new Download(source, { onProgress, signal });
  let runtime;
  const abort = () => runtime?.end(signal.reason);
  signal?.addEventListener("abort", abort);
  try {
    runtime = new Runtime(await Gpu.open(device));
    signal?.throwIfAborted();
    const description = await runtime.open(download);
    signal?.throwIfAborted();
    return modelOf(runtime, description);
  } catch (error) {
    runtime?.end(error);
    throw signal?.aborted ? signal.reason : (download.failure ?? error);
  } finally {
    signal?.removeEventListener("abort", abort);
    download.close();
  }
}
