// The rows of one embedding table that a page reads. It never holds any others.

import { cast, rowOf, sumOfSquares, zeros } from "./tensors.js";

/** @import { Floats, Tensor } from "./tensors.js" */
/** @import { Table } from "./program.js" */
/** @import { LocalRows } from "./states.js" */
/** @import { Call } from "./task.js" */

const SMALLEST = 2 ** -40; // too small to show in a norm, yet large enough to show by what factor it shrinks

export class CompactTable {
  /**
   * @param {Table} table
   * @param {Tensor[]} lookups The ids of all batches.
   */
  constructor(table, lookups) {
    const ids = new Set();
    for (const { values } of lookups) for (const id of values) ids.add(Number(id));
    this.table = table;
    /** @type {number[]} */
    this.rows = [...ids].sort((a, b) => a - b);
    this.places = new Map(this.rows.map((row, place) => [row, place]));
    const outside = this.rows.find((row) => row < 0 || row >= table.rows);
    if (outside !== undefined) {
      throw new RangeError(
        `${table.source} has id ${outside}, but layer '${table.layer}' has ${table.rows} rows. ` +
          "Raise input_dim, or correct the ids.",
      );
    }
  }

  /**
   * Replaces each id with its position among the rows that the page holds.
   * @param {Tensor} ids
   * @returns {Tensor}
   */
  renumbered({ shape, values }) {
    return { shape, values: Int32Array.from([...values], (id) => Number(this.places.get(Number(id)))) };
  }

  /**
   * Fetches one weight's rows. Under L2 or weight decay, an extra row stands for all others, with their joint norm.
   * @param {Call} call
   * @param {number} weight
   * @param {LocalRows} [own] If the weight is local, the rows that the client has trained so far.
   */
  async fetch(call, weight, own) {
    const served = await rowsOf(call, weight, this.rows);
    const compact = zeros([this.rows.length + Number(this.table.proxy), ...served.shape.slice(1)]);
    compact.values.set(own ? served.values.map((value) => value * own.scale) : served.values);
    this.rows.forEach((row, place) => rowOf(compact, place).set(own?.rows.get(row) ?? []));
    if (this.table.proxy) {
      const whole = this.table.norms.includes(weight) ? await squaredNorm(call, weight, own) : 0;
      const unread = Math.sqrt(Math.max(whole - sumOfSquares(compact.values), 0));
      rowOf(compact, this.rows.length)[0] = Math.max(unread, SMALLEST);
    }
    return compact;
  }

  /**
   * Splits a weight's change as the protocol asks: into the fraction by which every row has shrunk, and the rest.
   * @param {number} weight
   * @param {Floats} before
   * @param {Floats} change
   */
  split(weight, before, change) {
    const count = this.rows.length;
    const shrink = this.table.shrinks.includes(weight) ? rowOf(change, count)[0] / rowOf(before, count)[0] : undefined;
    const rest = zeros([count, ...change.shape.slice(1)]);
    rest.values.forEach((_, i) => (rest.values[i] = change.values[i] - (shrink ?? 0) * before.values[i]));
    return { shrink, rest };
  }

  /**
   * Returns a local weight's rows after training.
   * @param {number} weight
   * @param {Floats} before
   * @param {Floats} change
   * @param {LocalRows} [own]
   * @returns {LocalRows}
   */
  trained(weight, before, change, own) {
    const factor = 1 + (this.split(weight, before, change).shrink ?? 0);
    const rows = new Map([...(own?.rows ?? [])].map(([row, values]) => [row, values.map((value) => value * factor)]));
    this.rows.forEach((row, place) => {
      const moved = rowOf(change, place);
      rows.set(
        row,
        rowOf(before, place).map((value, i) => value + moved[i]),
      );
    });
    return { rows, scale: (own?.scale ?? 1) * factor };
  }
}

/** @param {number[]} rows */
export const asTensor = (rows) => ({ shape: [rows.length], values: cast(rows, "int64") });

/** @type {(call: Call, weight: number, rows: number[]) => Promise<Floats>} */
async function rowsOf(call, weight, rows) {
  return /** @type {Floats} */ ((await call("rows", { weight }, { rows: asTensor(rows) })).tensors.values);
}

/** @type {(call: Call, weight: number, own?: LocalRows) => Promise<number>} */
async function squaredNorm(call, weight, own) {
  const served = Number((await call("rows", { weight, norm: true })).tensors.squared_norm.values[0]);
  if (!own) return served;
  const replaced = await rowsOf(
    call,
    weight,
    [...own.rows.keys()].sort((a, b) => a - b),
  );
  const rest = own.scale ** 2 * (served - sumOfSquares(replaced.values));
  return [...own.rows.values()].reduce((sum, row) => sum + sumOfSquares(row), rest);
}
