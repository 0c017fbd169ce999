// One task, from start to finish: ids out, rows in, local steps, update out.

import { asTensor, CompactTable } from "./compact-table.js";
import { batcher } from "./examples.js";
import { asRows, asWhole, laidOver } from "./states.js";
import { cast, zeros } from "./tensors.js";

/** @import { Examples, Wanted } from "./examples.js" */
/** @import { Message } from "./message.js" */
/** @import { Program, Scope } from "./program.js" */
/** @import { State } from "./states.js" */
/** @import { Dtype, Floats, Tensor } from "./tensors.js" */
/** @typedef {(path: string, fields?: Message["fields"], tensors?: Message["tensors"]) => Promise<Message>} Call */
/** @typedef {Map<number, { version: string, tensor: Tensor }>} Frozen Weights that are fetched only if they change. */

/**
 * @typedef {object} Task The fields of a task that a page uses.
 * @property {string} lease
 * @property {string} run
 * @property {"train" | "evaluate" | "reconstruct" | "reads"} kind
 * @property {number} round
 * @property {"data" | "validation_data"} data
 * @property {number | "all"} batch_size
 * @property {number} local_epochs
 * @property {number | null} local_steps
 * @property {boolean} shuffle
 * @property {boolean} payloads
 * @property {{ start: string | null, keep: string[] }} local_weights
 * @property {PageFields} page
 */

/**
 * @typedef {object} PageFields
 * @property {string} program
 * @property {Wanted[]} columns
 * @property {{ state: string, inc: string }} shuffling
 * @property {Record<string, [Dtype, number[], string[]]>} values
 * @property {Record<string, [shape: number[], bits: number]>} seeds
 */

/** Does one task. Call `findRows`, `fetch` and `takeSteps` in that order, and then read the results. */
export class Work {
  /** @type {Scope} */
  #scope = new Map();
  /** @type {CompactTable[]} */
  #tables = [];
  /** @type {Scope[]} For each batch, the ids of every lookup. */
  #ids = [];
  #lastPause = performance.now();

  /**
   * @param {Task} task
   * @param {Program} program
   * @param {Examples} examples
   * @param {number[][][]} epochs
   */
  constructor(task, program, examples, epochs) {
    this.task = task;
    this.program = program;
    this.size = examples.size;
    this.epochs = epochs;
    this.load = batcher(examples, task.page.columns);
    for (const [name, [dtype, shape, values]] of Object.entries(task.page.values)) {
      this.#scope.set(name, { shape, values: cast(values, dtype) });
    }
  }

  /** Finds the rows that the steps will read. It returns them as the tensors of a `reads` result. */
  async findRows() {
    const { tables, functions } = this.program;
    const scope = new Map(this.#scope); // a copy, since drawing ids moves the seeds on
    for (const [number, batch] of tables.length ? this.epochs.flat().entries() : []) {
      await this.#load(batch, number, scope);
      await functions.ids.run(scope);
      this.#ids.push(new Map([...scope].filter(([name]) => name.startsWith("ids."))));
    }
    this.#tables = tables.map((table) => {
      return new CompactTable(
        table,
        this.#ids.flatMap((found) => table.ids.map((name) => valueOf(found, name))),
      );
    });
    return Object.fromEntries(this.#tables.map(({ table, rows }) => [`${table.weights[0]}.rows`, asTensor(rows)]));
  }

  /**
   * Gets the global weights, and puts the client's own in their place where it has them.
   * @param {Call} call
   * @param {State} state
   * @param {Frozen} frozen
   */
  async fetch(call, state, frozen) {
    const { weights, payloads } = this.program;
    const scope = this.#scope;
    const whole = [...weights.keys()].filter((i) => !weights[i].sparse);
    const held = Object.fromEntries(whole.map((i) => [i, weights[i].frozen ? (frozen.get(i)?.version ?? "") : null]));
    const { fields, tensors } = await call("weights", { held });
    for (const i of whole) {
      if (weights[i].frozen && tensors[i]) frozen.set(i, { version: fields.versions[i], tensor: tensors[i] });
      const served = /** @type {Floats} */ (tensors[i] ?? frozen.get(i)?.tensor);
      scope.set(`weight.${i}`, weights[i].local ? asWhole(state, i, served) : served);
    }
    for (const compact of this.#sparse()) {
      for (const i of compact.table.weights) {
        scope.set(`weight.${i}`, await compact.fetch(call, i, weights[i].local ? asRows(state, i) : undefined));
      }
    }
    weights.forEach((_, i) => scope.set(`start.${i}`, valueOf(scope, `weight.${i}`)));
    const sent = this.task.payloads ? (await call("payloads")).tensors : {};
    for (const [name, shape] of Object.entries({ ...payloads.down, ...payloads.client })) {
      scope.set(name, sent[name.slice("payload.".length)] ?? laidOver(state.whole[name], zeros(shape)));
    }
  }

  /** Takes all the steps, and returns the loss of the last epoch. */
  async takeSteps() {
    const { functions, metricState } = this.program;
    const scope = this.#scope;
    await functions.start.run(scope);
    const noMetrics = metricState.map((name) => valueOf(scope, name));
    let number = 0;
    for (const epoch of this.epochs) {
      metricState.forEach((name, i) => scope.set(name, noMetrics[i]));
      for (const batch of epoch) {
        await this.#load(batch, number, scope);
        for (const compact of this.#sparse()) {
          for (const name of compact.table.ids) {
            const ids = valueOf(this.#ids[number], name);
            scope.set(name, compact.renumbered(ids));
          }
        }
        await functions.step.run(scope);
        number++;
      }
    }
    const seen = this.epochs[this.epochs.length - 1].flat().length;
    scope.set("examples", { shape: [], values: Int32Array.of(this.size) });
    scope.set("scale", { shape: [], values: Float32Array.of(this.size / seen) });
    await functions.end.run(scope);
    return scope.has("loss") ? this.#floats("loss").values[0] : undefined;
  }

  /** Returns whether all changes are finite, including those of local weights. */
  isFinite() {
    return this.#changed().every(({ change }) => change.values.every(Number.isFinite));
  }

  /** Returns the tensors of the result that goes to the store. */
  update() {
    const metrics = valueOf(this.#scope, "metrics");
    /** @type {Record<string, Tensor>} */
    const tensors = { metrics: { ...metrics, values: cast(metrics.values, "float64") } };
    for (const name in this.program.payloads.up) tensors[name] = this.#floats(name);
    for (const { i, compact, before, change } of this.#changed().filter(({ local }) => !local)) {
      if (!compact) {
        tensors[i] = change;
        continue;
      }
      const { shrink, rest } = compact.split(i, before, change);
      Object.assign(tensors, { [`${i}.rows`]: asTensor(compact.rows), [`${i}.values`]: rest });
      if (shrink !== undefined) tensors[`${i}.shrink`] = { shape: [1], values: Float64Array.of(shrink) };
    }
    return tensors;
  }

  /**
   * Returns what the client keeps after the steps, or undefined if they have changed none of it.
   * @param {State} state
   * @returns {State | undefined}
   */
  stateAfter(state) {
    const [whole, tables] = [{ ...state.whole }, { ...state.tables }];
    const local = this.#changed().filter(({ local }) => local);
    const kept = Object.keys(this.program.payloads.client);
    for (const name of kept) whole[name] = this.#floats(name);
    for (const { i, compact, before, change } of local) {
      if (compact) {
        tables[i] = compact.trained(i, before, change, asRows(state, i));
        delete whole[`weight.${i}`];
      } else {
        whole[`weight.${i}`] = { ...before, values: before.values.map((value, at) => value + change.values[at]) };
        delete tables[i];
      }
    }
    return local.length || kept.length ? { whole, tables } : undefined;
  }

  #changed() {
    return [...this.program.weights.entries()]
      .filter(([, weight]) => weight.changes)
      .map(([i, { local }]) => {
        const compact = this.#sparse().find(({ table }) => table.weights.includes(i));
        return { i, local, compact, before: this.#floats(`start.${i}`), change: this.#floats(`change.${i}`) };
      });
  }

  #sparse() {
    return this.#tables.filter(({ table }) => table.sparse);
  }

  /** @param {string} name */
  #floats(name) {
    return /** @type {Floats} */ (this.#scope.get(name));
  }

  /**
   * Puts a batch into the scope. Now and then it pauses, so that the timer which renews the lease can run.
   * @param {number[]} batch
   * @param {number} number
   * @param {Scope} scope
   */
  async #load(batch, number, scope) {
    this.load(batch, scope);
    scope.set("batch", { shape: [], values: Int32Array.of(number) });
    if (performance.now() - this.#lastPause > 100) {
      await new Promise((resolve) => setTimeout(resolve));
      this.#lastPause = performance.now();
    }
  }
}

/** @type {(scope: Scope, name: string) => Tensor} */
const valueOf = (scope, name) => /** @type {Tensor} */ (scope.get(name));
