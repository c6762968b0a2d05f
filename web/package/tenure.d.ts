/**
 * Loads an artifact, the file that `tenure compile` writes. Its weights go to the GPU while they download.
 * It rejects with a {@link TenureError}.
 */
export function load(
  source: string | URL | Request | Response | Blob | ArrayBuffer | ArrayBufferView,
  options?: LoadOptions,
): Promise<Model>;

export interface LoadOptions {
  /** The page's own device. By default the model opens one, and destroys it with itself. */
  device?: GPUDevice;
  /** Gets the bytes of the file that have been loaded, and its length. */
  onProgress?: (progress: { loaded: number; total: number }) => void;
  /** Ends the loading, which then rejects with the signal's reason. */
  signal?: AbortSignal;
}

/** Calls that overlap run one after another, in the order in which they were made. */
export interface Model {
  /** All the GPU memory that it will ever take. */
  readonly totalBytes: number;
  /** What a budget keeps in the page's memory instead. */
  readonly hostBytes: number;
  /** An axis whose size may vary has a name in place of a size. */
  readonly inputs: readonly { name: string; dtype: DType; shape: (number | string)[] }[];
  readonly outputs: readonly string[];
  /** The names of what runs change: trained weights, an optimiser's moments, caches. */
  readonly state: readonly string[];
  /** The names of the classes, if it classifies photos. */
  readonly labels: readonly string[] | null;

  /** The inputs are copied at the call, so their arrays may be filled again at once. */
  run(inputs: Record<string, Input>, options?: RunOptions): Promise<Record<string, Tensor>>;
  /** The present value of one of {@link state}. */
  readState(name: string): Promise<Tensor>;
  /** Gives the caches among {@link state} the zeros that they began with. */
  resetCaches(): Promise<void>;
  /** Turns a photo upright, and resizes, crops and scales it as the artifact says, into a batch of one. */
  prepare(photo: ImageBitmapSource): Promise<Tensor>;
  /** Frees its memory. Calls that have not ended reject, and so do later ones. */
  destroy(): void;
}

export interface RunOptions {
  /** Only these are read back. */
  outputs?: readonly string[];
  /** Ends the run, which then rejects with the signal's reason. One that changes state goes on once it has begun. */
  signal?: AbortSignal;
}

/** Row-major. A float input takes any array of floats, and any other input any array of integers that fit it. */
export interface Input {
  data: ArrayBufferView;
  shape: readonly number[];
}

/** A result. All floats come as `f32`. */
export type Tensor = { [D in keyof Arrays]: { dtype: D; data: Arrays[D]; shape: number[] } }[keyof Arrays];

export type DType = keyof Arrays | "f16" | "bf16" | "f64";

interface Arrays {
  f32: Float32Array;
  i64: BigInt64Array;
  u64: BigUint64Array;
  i32: Int32Array;
  u32: Uint32Array;
  i16: Int16Array;
  u16: Uint16Array;
  i8: Int8Array;
  u8: Uint8Array;
  bool: Uint8Array;
}

/** Its message names the cause and the way out. */
export class TenureError extends Error {
  readonly name: "TenureError";
  readonly code: ErrorCode;
}

export type ErrorCode =
  /** The browser has no WebGPU, or no GPU for it. */
  | "no-webgpu"
  /** The artifact was compiled for more than the device has, or the page may not run wasm. */
  | "unsupported"
  /** On the GPU or in the page. */
  | "out-of-memory"
  | "device-lost"
  /** The file could not be fetched. */
  | "download"
  /** The file is no artifact. */
  | "wrong-file"
  /** It is cut short or altered. */
  | "damaged-file"
  /** A later Tenure wrote it. */
  | "newer-file"
  /** An argument is wrong, or has values that the model does not allow. */
  | "input"
  /** A value does not fit half precision. */
  | "overflow"
  | "destroyed"
  /** A fault in Tenure or in the browser. */
  | "internal";

declare global {
  // So that a project without WebGPU's types compiles too.
  interface GPUDevice {}
}
