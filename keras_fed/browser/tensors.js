// Arrays with a shape, and the few things that the worker does to them outside LiteRT.

/** @typedef {Float32Array | Float64Array | Int32Array | BigInt64Array | Uint8Array} Values */
/** @typedef {{ shape: number[], values: Values }} Tensor */
/** @typedef {{ shape: number[], values: Float32Array }} Floats */
/** @typedef {keyof typeof ARRAYS} Dtype */

export const ARRAYS = {
  float32: Float32Array,
  float64: Float64Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
};

/** @param {number[]} shape */
export const sizeOf = (shape) => shape.reduce((a, b) => a * b, 1);

/** @param {Values} values */
export const dtypeOf = (values) =>
  /** @type {Dtype} */ (Object.entries(ARRAYS).find(([, kind]) => values instanceof kind)?.[0]);

/** @param {Values} values */
export const bytesOf = (values) => new Uint8Array(values.buffer, values.byteOffset, values.byteLength);

/**
 * Returns a copy of some bytes, as values of one type.
 * @param {Uint8Array} bytes
 * @param {Dtype} dtype
 * @returns {Values}
 */
export const fromBytes = (bytes, dtype) => new ARRAYS[dtype](bytes.slice().buffer);

/**
 * @param {ArrayLike<number | bigint | string>} values
 * @param {Dtype} dtype
 * @returns {Values}
 */
export function cast(values, dtype) {
  if (values instanceof ARRAYS[dtype]) return /** @type {Values} */ (values);
  return dtype === "int64" ? BigInt64Array.from(values, BigInt) : new ARRAYS[dtype](Array.from(values, Number));
}

/**
 * @param {number[]} shape
 * @returns {Floats}
 */
export const zeros = (shape) => ({ shape, values: new Float32Array(sizeOf(shape)) });

/**
 * Returns one row of a matrix, as a view.
 * @param {Floats} matrix
 * @param {number} number
 */
export function rowOf({ shape, values }, number) {
  const width = sizeOf(shape.slice(1));
  return values.subarray(number * width, (number + 1) * width);
}

/** @param {Float32Array} values */
export const sumOfSquares = (values) => values.reduce((sum, value) => sum + value * value, 0);
