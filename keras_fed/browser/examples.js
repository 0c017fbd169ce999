// A page's data: its form, which is all that the store learns of it, and its batches.

import { columnOf, hasShape } from "./arrays.js";
import { sizeOf } from "./tensors.js";

/** @import { ArrayData, Column, Flat } from "./arrays.js" */
/** @import { Scope } from "./program.js" */
/** @typedef {ArrayData | Record<string, ArrayData> | readonly Flat[]} Arrays One, or several by name or position. */
/** @typedef {{ x: Arrays, y?: Arrays, sampleWeight?: Arrays }} Data */
/** @typedef {{ size: number, columns: Column[], weights: Float64Array, form: object | null }} Examples */
/** @typedef {{ source: string | null, kind: string, shape: number[], whole: boolean, ids: boolean }} Wanted */

// An example counts only with this fraction of the heaviest one's weight. Else 1e-30 would pass where 0 does not.
const NEGLIGIBLE = 1e-3;

/**
 * @param {Data | null | undefined} data
 * @param {string} name
 * @returns {Examples}
 */
export function examplesOf(data, name) {
  if (data == null) return { size: 0, columns: [], weights: new Float64Array(), form: null };
  const { x, y, sampleWeight, ...others } = data;
  if (x == null || Object.keys(others).length) {
    throw new TypeError(`${name} must be { x, y } or { x, y, sampleWeight }, but has the keys ${Object.keys(data)}.`);
  }
  /** @type {Column[]} */
  const columns = [];
  /** @type {(item: any, at: string) => unknown} */
  const structureOf = (item, at) => {
    if (item == null) return null;
    if (Array.isArray(item) && hasShape(item[0])) return { $tuple: item.map((a, i) => structureOf(a, `${at}[${i}]`)) };
    if (item.constructor !== Object || hasShape(item)) return String(columns.push(columnOf(item, at)) - 1);
    return Object.fromEntries(Object.entries(item).map(([key, value]) => [key, structureOf(value, `${at}.${key}`)]));
  };
  const structure = Object.entries({ x, y, sampleWeight }).map(([key, item]) => structureOf(item, `${name}.${key}`));
  if (new Set(columns.map(({ shape }) => shape[0])).size !== 1) {
    const counts = columns.map((column) => `${column.name} has ${column.shape[0]}`).join(", ") || "there are none";
    throw new TypeError(`Every array must have one entry for each example, but ${counts}.`);
  }
  const specs = columns.map(({ indices, dtype, shape }) => {
    return { kind: indices ? "sparse" : "dense", dtype, shape: shape.slice(1), ragged_rank: 0 };
  });
  const size = columns[0].shape[0];
  const weighting = columns.filter((column) => column.name.startsWith(`${name}.sampleWeight`));
  return { size, columns, weights: weightsOf(weighting, size), form: size ? { structure, specs: { ...specs } } : null };
}

/**
 * Returns each example's sample weight. An example that has several, for its steps or outputs, gets the largest.
 * @param {Column[]} columns
 * @param {number} size
 */
function weightsOf(columns, size) {
  const weights = new Float64Array(size).fill(columns.length ? 0 : 1);
  for (const { shape, values, indices } of columns) {
    const width = sizeOf(shape.slice(1));
    values.forEach((value, i) => {
      const example = indices ? indices[i * shape.length] : Math.floor(i / width);
      if (Math.abs(value) > weights[example]) weights[example] = Math.abs(value);
    });
  }
  return weights;
}

/**
 * Counts the distinct examples among some, leaving out those whose weight is too small to hide any other.
 * @param {Examples} examples
 * @param {Iterable<number>} chosen
 */
export function countAmong({ weights }, chosen) {
  const found = Array.from(new Set(chosen), (example) => weights[example]);
  const heaviest = found.reduce((a, b) => Math.max(a, b), 0);
  return found.filter((weight) => weight > 0 && weight >= NEGLIGIBLE * heaviest).length;
}

/**
 * Returns a function that puts some of the examples into a scope, as the columns that the program wants.
 * @param {Examples} examples
 * @param {Wanted[]} wanted
 * @returns {(chosen: number[], scope: Scope) => void}
 */
export function batcher({ size, columns }, wanted) {
  const makers = wanted.map((want) => {
    const shape = [size, ...want.shape];
    const ones = () => ({ shape, values: new Float64Array(sizeOf(shape)).fill(1) });
    const column = want.source === null ? ones() : checked(columns[Number(want.source)], want);
    return want.kind === "sparse" ? sparseBatches({ ...column, shape }) : denseBatches({ ...column, shape });
  });
  return (chosen, scope) => {
    makers.forEach((make, n) => make(chosen).forEach((part, i) => scope.set(`data.${n}.${i}`, part)));
    scope.set("examples", { shape: [], values: Int32Array.of(chosen.length) });
  };
}

/** @type {(column: Column, want: Wanted) => Column} */
function checked(column, { whole, ids }) {
  if (whole && !column.values.every(Number.isInteger)) {
    throw new TypeError(`${column.name} has fractions or NaN, but the model takes whole numbers there.`);
  }
  if (ids && !whole && column.values.some((value) => Number.isInteger(value) && Math.abs(value) >= 2 ** 24)) {
    throw new TypeError(
      `${column.name} has ids from 2^24 on, and the model takes it as float32, where they turn into their ` +
        'neighbours. Declare the keras.Input with dtype="int64".',
    );
  }
  return column;
}

/** @param {Pick<Column, "shape" | "values">} column */
function denseBatches({ shape: [, ...shape], values }) {
  const width = sizeOf(shape);
  return (/** @type {number[]} */ chosen) => {
    const batch = new Float64Array(chosen.length * width);
    chosen.forEach((example, i) => batch.set(values.subarray(example * width, (example + 1) * width), i * width));
    return [{ shape: [chosen.length, ...shape], values: batch }];
  };
}

/** @param {Pick<Column, "shape" | "values" | "indices">} column It may be dense. */
function sparseBatches({ shape, values, indices }) {
  const rank = shape.length;
  /** @type {{ place: number[], value: number }[][]} */
  const byExample = Array.from({ length: shape[0] }, () => []);
  values.forEach((value, i) => {
    if (!indices && value === 0) return;
    const along = (/** @type {number} */ axis) => Math.floor(i / sizeOf(shape.slice(axis + 1))) % shape[axis];
    const [example, ...place] = shape.map((_, axis) => (indices ? indices[i * rank + axis] : along(axis)));
    byExample[example].push({ place, value });
  });
  return (/** @type {number[]} */ chosen) => {
    const places = chosen.flatMap((example, i) => byExample[example].flatMap(({ place }) => [i, ...place]));
    const numbers = chosen.flatMap((example) => byExample[example].map(({ value }) => value));
    return [
      { shape: [numbers.length, rank], values: Float64Array.from(places) },
      { shape: [numbers.length], values: Float64Array.from(numbers) },
      { shape: [rank], values: Float64Array.of(chosen.length, ...shape.slice(1)) },
    ];
  };
}
