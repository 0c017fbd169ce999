// Random numbers that only the page knows.

import { sizeOf } from "./tensors.js";

/** @import { PageFields } from "./task.js" */

/** @param {number} bits At most 128. */
function draw(bits) {
  const [high, low] = crypto.getRandomValues(new BigUint64Array(2));
  return BigInt.asUintN(bits, (high << 64n) | low);
}

/** Returns a unique name that nobody can guess. */
export const newName = () => draw(128).toString(16);

/**
 * Returns a task's fields with fresh seeds for the order of the examples and for all that the model draws.
 * @param {PageFields} page
 * @returns {PageFields}
 */
export function withSecretSeeds(page) {
  const values = { ...page.values };
  for (const [name, [shape, bits]] of Object.entries(page.seeds)) {
    values[name] = ["int64", shape, Array.from({ length: sizeOf(shape) }, () => String(draw(bits)))];
  }
  return { ...page, values, shuffling: { state: String(draw(128)), inc: String(draw(128) | 1n) } };
}
