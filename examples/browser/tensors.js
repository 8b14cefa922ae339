// Tensors in JSON, as audionnx writes them: {"dtype": "float32", "shape": [1, 2], "data": [0.5, 1]}.

/** @import { Tensor } from "onnxruntime-web" */
/** @typedef {typeof import("onnxruntime-web")} Ort */
/** @typedef {{dtype: string, shape: readonly number[], data?: ArrayLike<number | string | boolean>}} Plain */

/**
 * Without `data`, the tensor holds zeros.
 * @param {Ort} ort
 * @param {Plain} plain
 * @returns {Tensor}
 */
export function toTensor(ort, { dtype, shape, data }) {
  const values = data ?? new Uint8Array(shape.reduce((count, size) => count * size, 1));
  /** @type {any} */
  let typed;
  if (dtype === "float32") typed = Float32Array.from(values, Number);
  else if (dtype === "float16") typed = Uint16Array.from(values, (x) => toHalfBits(Number(x)));
  else if (dtype.endsWith("int64")) typed = Array.from(values, BigInt);
  else typed = Array.from(values, Number);
  return new ort.Tensor(/** @type {any} */ (dtype), typed, shape);
}

/**
 * A tensor's values as ordinary numbers, whatever its type.
 * @param {Tensor} tensor
 * @returns {number[]}
 */
export function toNumbers({ type, data }) {
  // Engines that have no Float16Array, such as Node 20, give the bits.
  if (type === "float16" && data instanceof Uint16Array) return Array.from(data, fromHalfBits);
  return Array.from(/** @type {ArrayLike<unknown>} */ (data), Number);
}

/** float16 has a sign, 5 bits of exponent and 10 of fraction. @param {number} bits */
function fromHalfBits(bits) {
  const sign = bits >> 15 ? -1 : 1;
  const [exponent, fraction] = [(bits >> 10) & 31, bits & 1023];
  if (exponent === 31) return fraction ? NaN : sign * Infinity;
  return sign * (exponent ? 1024 + fraction : 2 * fraction) * 2 ** (exponent - 25);
}

/** @param {number} value */
function toHalfBits(value) {
  if (Number.isNaN(value)) return 0x7e00;
  const [sign, size] = [value < 0 ? 0x8000 : 0, Math.abs(value)];
  if (size >= 65520) return sign | 0x7c00;
  const exponent = Math.max(-14, Math.floor(Math.log2(size)));
  return sign | ((exponent + 14) * 1024 + Math.round(size * 2 ** (10 - exponent)));
}
