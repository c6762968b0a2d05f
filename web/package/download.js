// A model's file, read piece by piece from wherever it is.

import { TenureError } from "./error.js";
import { pauses } from "./pause.js";

const LONGEST_PIECE = 2 ** 20;

export class Download {
  /** Why a read failed. */
  failure;
  /** The file's length, once its header has told it. */
  total;
  #loaded = 0;
  #unread = new Uint8Array();
  #pause = pauses();
  #reader;
  #onProgress;

  constructor(source, { onProgress, signal }) {
    this.#onProgress = onProgress;
    this.#reader = streamOf(source, signal).then((stream) => stream.getReader());
    // The first read reports it.
    this.#reader.catch(() => {});
  }

  /** The next bytes: at most so many, and none at the end. */
  async read(most) {
    try {
      await this.#pause();
      if (this.#unread.length === 0) this.#unread = await nextChunk(await this.#reader);
      const piece = this.#unread.subarray(0, Math.min(most, LONGEST_PIECE));
      this.#unread = this.#unread.subarray(piece.length);
      this.#loaded += piece.length;
      if (piece.length > 0 && this.#loaded <= this.total) {
        this.#onProgress?.({ loaded: this.#loaded, total: this.total });
      }
      return piece;
    } catch (error) {
      this.failure = error;
      throw error;
    }
  }

  close() {
    this.#onProgress = undefined;
    this.#reader.then((reader) => reader.cancel()).catch(() => {});
  }
}

async function fetched(source, signal) {
  const fail = (why, cause) => {
    throw new TenureError("download", `cannot download the model from ${source.url ?? source}: ${why}`, { cause });
  };
  const unreachable = (cause) =>
    fail(`${cause?.message}; check the network, and that the server allows this origin`, cause);
  const response = source instanceof Response ? source : await fetch(source, { signal }).catch(unreachable);
  if (!response.ok) fail(`the server answered ${response.status}; check the address`);
  if (response.bodyUsed || response.body?.locked) fail("the response has been read already; fetch it again");
  return response;
}

async function streamOf(source, signal) {
  if (source instanceof Blob) return source.stream();
  if (source instanceof ArrayBuffer) return streamOfBytes(new Uint8Array(source));
  if (ArrayBuffer.isView(source)) {
    return streamOfBytes(new Uint8Array(source.buffer, source.byteOffset, source.byteLength));
  }
  if (typeof source === "string" || [URL, Request, Response].some((kind) => source instanceof kind)) {
    return (await fetched(source, signal)).body ?? new Blob().stream();
  }
  throw new TenureError("input", `cannot load a model from ${source}; give a URL, a Response, a File or bytes`);
}

/** A `Blob` or a `Response` would copy them all. */
function streamOfBytes(bytes) {
  const start = (stream) => {
    stream.enqueue(bytes);
    stream.close();
  };
  return new ReadableStream({ start });
}

/** Empty only at the end. */
async function nextChunk(reader) {
  for (;;) {
    const { done, value } = await reader.read().catch((cause) => {
      throw new TenureError("download", `the model's download broke off (${cause?.message}); load it again`, { cause });
    });
    if (done) return new Uint8Array();
    if (value.length > 0) return value;
  }
}
