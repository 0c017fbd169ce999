// What a client keeps between rounds: its local weights, and its algorithm's payloads. It is in IndexedDB, so that it
// outlasts the page. Only the server knows whether a round has counted, so there are several versions.

import { newName } from "./secrets.js";
import { rowOf, sizeOf } from "./tensors.js";

/** @import { Floats } from "./tensors.js" */
/** @typedef {{ rows: Map<number, Float32Array>, scale: number }} LocalRows Others are the server's, times `scale`. */
/** @typedef {{ whole: Record<string, Floats>, tables: Record<number, LocalRows> }} State */
/** @typedef {Record<string, State>} Versions */

/** @returns {State} */
export const noState = () => ({ whole: {}, tables: {} });

/** @type {(state: State) => State} */
export const withoutWeights = ({ whole }) => ({
  whole: Object.fromEntries(Object.entries(whole).filter(([name]) => !name.startsWith("weight."))),
  tables: {},
});

/** The versions of one client's state in one run. */
export class States {
  #key;
  #keyOfFormat1;

  /** @param {{ run: string, client: string, url: string }} owner */
  constructor({ run, client, url }) {
    this.#key = JSON.stringify([run, client]);
    this.#keyOfFormat1 = JSON.stringify([url, client]);
  }

  /**
   * @param {string} version
   * @returns {Promise<State | undefined>}
   */
  async get(version) {
    return (await this.#transact())[version];
  }

  /**
   * Stores a state, returns its version, and forgets the run's other versions that are not to be kept.
   * @param {State} state
   * @param {string[]} keep
   */
  async put(state, keep) {
    const version = newName();
    await this.#transact((versions) => {
      const kept = Object.entries(versions).filter(([name]) => keep.includes(name));
      return { ...Object.fromEntries(kept), [version]: state };
    });
    return version;
  }

  /**
   * Reads the versions, and replaces them with what `change` returns. A record of format 1 does not say whose run it
   * is, so it is only read. Its versions have random names, which only the run that made them asks for.
   * @param {(versions: Versions) => Versions} [change]
   * @returns {Promise<Versions>}
   */
  #transact(change) {
    return new Promise((resolve, reject) => {
      const opening = indexedDB.open("keras-fed", 1);
      opening.onupgradeneeded = () => opening.result.createObjectStore("states");
      opening.onerror = () => reject(opening.error);
      opening.onsuccess = () => {
        const transaction = opening.result.transaction("states", change ? "readwrite" : "readonly");
        const store = transaction.objectStore("states");
        const [older, own] = [store.get(this.#keyOfFormat1), store.get(this.#key)];
        const versions = () => ({ ...older.result, ...own.result });
        own.onsuccess = () => change && store.put(change(versions()), this.#key);
        transaction.oncomplete = () => resolve(versions());
        transaction.onabort = () => reject(transaction.error);
        opening.result.close();
      };
    });
  }
}

/**
 * Returns a local weight as rows. It may have been kept whole, since a table can be sparse in only some tasks.
 * @param {State} state
 * @param {number} weight
 * @returns {LocalRows | undefined}
 */
export function asRows({ whole, tables }, weight) {
  const own = whole[`weight.${weight}`];
  if (!own) return tables[weight];
  return { rows: new Map(Array.from({ length: own.shape[0] }, (_, row) => [row, rowOf(own, row)])), scale: 1 };
}

/**
 * Returns a local weight in full, with the server's `initial` values wherever the client has none.
 * @param {State} state
 * @param {number} weight
 * @param {Floats} initial
 * @returns {Floats}
 */
export function asWhole({ whole, tables }, weight, initial) {
  const own = tables[weight];
  if (!own) return laidOver(whole[`weight.${weight}`], initial);
  const result = { ...initial, values: initial.values.map((value) => value * own.scale) };
  for (const [row, values] of own.rows) rowOf(result, row).set(values);
  return result;
}

/**
 * Returns a kept array in the shape of `initial`. If the model has grown since, `initial` fills the new entries.
 * @param {Floats | undefined} kept
 * @param {Floats} initial
 * @returns {Floats}
 */
export function laidOver(kept, initial) {
  if (!kept) return initial;
  if (String(kept.shape) === String(initial.shape)) return kept;
  if (kept.shape.length !== initial.shape.length || kept.shape.some((size, axis) => size > initial.shape[axis])) {
    throw new Error(
      `This browser has kept an array of shape [${kept.shape}] for the run, but its model now has [${initial.shape}] ` +
        "there. Start a new run for another model.",
    );
  }
  const [from, to] = [kept, initial].map(({ shape }) => shape.map((_, axis) => sizeOf(shape.slice(axis + 1))));
  const values = initial.values.slice();
  kept.values.forEach((value, i) => {
    values[kept.shape.reduce((at, size, axis) => at + (Math.floor(i / from[axis]) % size) * to[axis], 0)] = value;
  });
  return { ...initial, values };
}
