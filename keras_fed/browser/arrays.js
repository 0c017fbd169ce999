// Checks the arrays that a page passes, and brings them into one form.

import { sizeOf } from "./tensors.js";

/** @typedef {number | bigint | boolean} Scalar */
/** @typedef {ArrayLike<Scalar> | readonly ArrayLike<Scalar>[] | readonly (readonly any[])[]} Nested */
/** @typedef {{ values: ArrayLike<Scalar>, shape: readonly number[] }} Flat In row-major order. */
/** @typedef {Flat & { indices: Nested }} Sparse As in a `SparseTensor`: a row of `indices` for each value. */
/** @typedef {Nested | Flat | Sparse} ArrayData */

/**
 * @typedef {object} Column
 * @property {string} name What error messages call it.
 * @property {number[]} shape
 * @property {Float64Array} values
 * @property {"float32" | "int32" | "int64"} dtype
 * @property {Float64Array} [indices] Only a sparse column has them.
 */

/**
 * @param {any} value
 * @returns {value is ArrayLike<any> & Iterable<any>}
 */
const isList = (value) => Array.isArray(value) || ArrayBuffer.isView(value);

/**
 * @param {any} value
 * @returns {value is Flat}
 */
export const hasShape = (value) => isList(value?.shape) && isList(value.values);

/**
 * @param {any} given
 * @param {string} name
 * @returns {Column}
 */
export function columnOf(given, name) {
  const { values, shape: found, floats } = flattened(hasShape(given) ? given.values : given, name);
  const shape = hasShape(given) ? Array.from(given.shape, Number) : found;
  const whole = !floats && values.every(Number.isInteger);
  /** @type {Column["dtype"]} */
  const dtype = !whole ? "float32" : values.every((value) => value === (value | 0)) ? "int32" : "int64";
  const column = { name, shape, values, dtype };
  if (!shape.length || !shape.every((size) => Number.isInteger(size) && size >= 0)) {
    throw new TypeError(`${name} must be an array with an entry for each example, or { values, shape }.`);
  }
  if (given.indices === undefined) {
    if (values.length === sizeOf(shape)) return column;
    throw new TypeError(`${name} has ${values.length} values, but its shape [${shape}] needs ${sizeOf(shape)}.`);
  }
  const indices = flattened(given.indices, `${name}.indices`).values;
  if (indices.length !== values.length * shape.length) {
    throw new TypeError(`${name}.indices must have ${shape.length} numbers for each of its ${values.length} values.`);
  }
  if (!indices.every((index, i) => Number.isInteger(index) && index >= 0 && index < shape[i % shape.length])) {
    throw new TypeError(`${name} has an index outside its shape [${shape}].`);
  }
  return inReadingOrder({ ...column, indices });
}

/**
 * @param {any} nested
 * @param {string} name
 */
function flattened(nested, name) {
  /** @type {number[]} */
  const shape = [];
  let floats = false;
  for (let first = nested; isList(first); first = first[0]) {
    shape.push(first.length);
    floats = first instanceof Float32Array || first instanceof Float64Array;
  }
  const values = new Float64Array(sizeOf(shape));
  let count = 0;
  /** @type {(item: any, depth: number) => void} */
  const add = (item, depth) => {
    if (depth < shape.length) {
      if (!isList(item) || item.length !== shape[depth]) {
        throw new TypeError(`The rows of ${name} differ in length. Pad them, or pass { indices, values, shape }.`);
      }
      for (const inner of item) add(inner, depth + 1);
    } else if (typeof item === "bigint" && !Number.isSafeInteger(Number(item))) {
      throw new TypeError(`${name} has an integer beyond 2^53, which a page cannot use.`);
    } else if (["number", "bigint", "boolean"].includes(typeof item)) {
      values[count++] = Number(item);
    } else {
      throw new TypeError(
        `${name} must hold numbers, but has ${item == null ? item : `a value of type ${typeof item}`}.`,
      );
    }
  };
  add(nested, 0);
  return { values, shape, floats };
}

/** @param {Column & { indices: Float64Array }} column */
function inReadingOrder(column) {
  const { indices, values, shape } = column;
  /** @param {number} entry */
  const place = (entry) => indices.subarray(entry * shape.length, (entry + 1) * shape.length);
  const order = [...values.keys()].sort((a, b) => place(a).reduce((sign, at, axis) => sign || at - place(b)[axis], 0));
  return {
    ...column,
    indices: Float64Array.from(order.flatMap((entry) => [...place(entry)])),
    values: Float64Array.from(order, (entry) => values[entry]),
  };
}
