// The functions that the store has compiled from the Keras model. docs/protocol.md describes them.

import { portsOf, withoutXnnpack } from "./flatbuffer.js";
import { CompiledModel, complaints } from "./runtime.js";
import { ARRAYS, bytesOf, cast, fromBytes, sizeOf } from "./tensors.js";

/** @import { Dtype, Tensor } from "./tensors.js" */
/** @import { Message } from "./message.js" */
/** @typedef {Map<string, Tensor>} Scope The latest value of each name. */
/** @typedef {{ name: string, shape: number[] } & Record<"sparse" | "local" | "changes" | "frozen", boolean>} Weight */

/**
 * @typedef {object} FunctionForm
 * @property {[name: string, dtype: Dtype, padded: boolean][]} inputs
 * @property {[name: string, dtype: Dtype, rank: number][]} outputs
 * @property {string[]} checks
 */

/**
 * @typedef {object} Table
 * @property {number[]} weights The positions of the weights that are read by the same ids.
 * @property {number} rows
 * @property {string[]} ids The names of its lookups.
 * @property {boolean} sparse
 * @property {boolean} proxy Whether one more row stands for all that the page does not read.
 * @property {number[]} norms The weights for which that row needs their joint norm.
 * @property {number[]} shrinks The weights whose unread rows shrink.
 * @property {string} layer
 * @property {string} source
 */

/** The model has rejected a batch. The text is the store's own, so it says nothing of the data. */
export class FailedCheck extends Error {}

export class Program {
  /**
   * @param {string} version
   * @param {Message} message
   */
  constructor(version, { fields, tensors }) {
    this.version = version;
    /** @type {Weight[]} */
    this.weights = fields.weights;
    /** @type {Table[]} */
    this.tables = fields.tables;
    /** @type {string[]} */
    this.metricState = fields.metric_state;
    /** @type {Record<"down" | "client" | "up", Record<string, number[]>>} */
    this.payloads = fields.payloads;
    /** @type {Record<string, StatelessFunction>} */
    this.functions = {};
    for (const [name, form] of Object.entries(fields.functions)) {
      this.functions[name] = new StatelessFunction(form, /** @type {Uint8Array} */ (tensors[name].values));
    }
  }

  delete() {
    for (const each of Object.values(this.functions)) each.delete();
  }
}

/** A LiteRT model that packs all of its results into one output, which is as long as its last input. */
class StatelessFunction {
  #form;
  #file;
  #room = new Int32Array(256);
  /** @type {CompiledModel | undefined} */
  #model;

  /**
   * @param {FunctionForm} form
   * @param {Uint8Array} file
   */
  constructor(form, file) {
    this.#form = form;
    this.#file = withoutXnnpack(file);
  }

  /**
   * Takes its inputs from the scope, and puts its outputs there.
   * @param {Scope} scope
   */
  async run(scope) {
    const inputs = this.#form.inputs.map(([name, dtype, padded]) => {
      const { shape, values } = /** @type {Tensor} */ (scope.get(name));
      const input = { shape, values: cast(values, dtype) };
      return padded ? withOneMoreRow(input, dtype) : input;
    });
    let words = await this.#words(inputs);
    if (words[1] > words.length) {
      this.delete();
      this.#room = new Int32Array(Math.ceil(1.25 * words[1]));
      words = await this.#words(inputs);
    }
    let at = 2;
    for (const [name, dtype, rank] of this.#form.outputs) {
      const shape = [...words.subarray(at, (at += rank))];
      const bytes = new Uint8Array(words.buffer, 4 * at, sizeOf(shape) * ARRAYS[dtype].BYTES_PER_ELEMENT);
      scope.set(name, { shape, values: fromBytes(bytes, dtype) });
      at += bytes.length / 4;
    }
    const failed = this.#form.checks.find((_, i) => !scope.get("checks")?.values[i]);
    if (failed) throw new FailedCheck(`${failed}.`);
  }

  delete() {
    this.#model?.delete();
    this.#model = undefined;
  }

  /** @param {Tensor[]} inputs */
  async #words(inputs) {
    const room = { shape: [this.#room.length], values: this.#room };
    if (!this.#model) {
      const ports = portsOf(this.#file);
      ports.inputs.find(({ name }) => name === inputName(inputs.length))?.resize(room.shape);
      ports.outputs[0].resize(room.shape);
      this.#model = await CompiledModel.of(this.#file);
    }
    // A run that fails can leave the output as it was, without an error. Only the last op copies this number there.
    crypto.getRandomValues(this.#room.subarray(0, 1));
    const named = Object.fromEntries([...inputs, room].map((input, i) => [inputName(i), input]));
    const [output] = Object.values(await this.#model.run(named).catch(() => ({})));
    const words = new Int32Array(output?.buffer ?? []);
    if (words[0] !== this.#room[0]) {
      throw new Error(`LiteRT could not run the model's step on this page's data. ${complaints()}`);
    }
    return words;
  }
}

/**
 * Appends a row of zeros, since LiteRT.js takes no empty inputs.
 * @type {(tensor: Tensor, dtype: Dtype) => Tensor}
 */
function withOneMoreRow({ shape: [rows, ...row], values }, dtype) {
  const longer = new ARRAYS[dtype](values.length + sizeOf(row));
  bytesOf(longer).set(bytesOf(values));
  return { shape: [rows + 1, ...row], values: longer };
}

/** @param {number} number */
const inputName = (number) => `input_${String(number).padStart(5, "0")}`;
