// A page's tensors, as the bytes that the runtime takes and gives.

import { TenureError } from "./error.js";

const ARRAYS = {
  f32: "Float32Array",
  f64: "Float64Array",
  f16: "Float16Array",
  i64: "BigInt64Array",
  u64: "BigUint64Array",
  i32: "Int32Array",
  u32: "Uint32Array",
  i16: "Int16Array",
  u16: "Uint16Array",
  i8: "Int8Array",
  u8: "Uint8Array",
  bool: "Uint8Array",
};
const DTYPES = new Map([
  ...Object.entries(ARRAYS).map(([dtype, array]) => [array, dtype]),
  ["Uint8Array", "u8"],
  ["Uint8ClampedArray", "u8"],
]);

/** A copy, since the page may fill its array again while the call waits. */
export function packed(name, tensor) {
  const refuse = (fault) => {
    throw new TenureError("input", `the input \`${name}\` ${fault}`);
  };
  const { data, shape } = tensor ?? {};
  const dtype = DTYPES.get(data?.[Symbol.toStringTag]);
  if (!dtype) refuse("must be { data, shape }, with a typed array such as a Float32Array for data");
  if (!Array.isArray(shape) || !shape.every((size) => Number.isInteger(size) && size >= 0 && size < 2 ** 31)) {
    refuse("needs a shape, which is an array of whole numbers such as [1, 3, 224, 224]");
  }
  const count = shape.reduce((product, size) => product * size, 1);
  if (count !== data.length) refuse(`has ${data.length} elements, but its shape [${shape.join(", ")}] needs ${count}`);
  if (count === 0) return { name, dtype, shape: [...shape], bytes: new Uint8Array() };
  try {
    return {
      name,
      dtype,
      shape: [...shape],
      bytes: new Uint8Array(data.buffer, data.byteOffset, data.byteLength).slice(),
    };
  } catch (cause) {
    throw new TenureError("out-of-memory", `the page has no room for the input \`${name}\`; give a smaller batch`, {
      cause,
    });
  }
}

export function unpacked({ dtype, shape, bytes }) {
  return { data: new globalThis[ARRAYS[dtype]](bytes.buffer), shape, dtype };
}
