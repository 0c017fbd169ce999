// Runs models on the WebAssembly core of LiteRT.js. Its wrapper classes take neither int64 nor shapes that vary.

import { notLoaded } from "./errors.js";
import { bytesOf, dtypeOf } from "./tensors.js";

/** @import { Tensor } from "./tensors.js" */
/** @typedef {import("@litertjs/core").LiteRt["liteRtWasm"]} Core */
/** @typedef {{ core: Core, environment: ReturnType<Core["LiteRtEnvironment"]["create"]> }} Runtime */

/** @type {Record<string, any>} */
const ELEMENT_TYPES = { float32: { value: 1 }, int32: { value: 2 }, int64: { value: 4 } };

/** @type {Promise<Runtime> | undefined} */
let loading;
/** @type {string[]} What LiteRT has printed during the last call. */
const printed = [];

/** Loads LiteRT.js, once. */
export function runtime() {
  return (loading ??= load());
}

/** @returns {Promise<Runtime>} */
async function load() {
  const [script, wasm] = ["js", "wasm"].map((type) => new URL(`./litert/runtime.${type}`, import.meta.url));
  try {
    const { default: create } = await import(script.href);
    const printErr = (/** @type {string} */ line) => printed.push(line);
    /** @type {Core} */
    const core = await create({ locateFile: () => wasm.href, printErr });
    core.setupLogging();
    return { core, environment: core.LiteRtEnvironment.create(null) };
  } catch (cause) {
    loading = undefined;
    const fix = "Serve all that `keras-fed browser` writes, and allow WebAssembly.";
    throw Object.assign(await notLoaded("LiteRT.js", new URL(".", script), fix), { cause });
  }
}

/** Returns the errors that LiteRT has printed during the last call. */
export const complaints = () =>
  printed
    .filter((line) => line.startsWith("ERROR"))
    .slice(0, 3)
    .join(" ");

/** A model that is ready to run. The shapes in its file decide the sizes of its outputs. */
export class CompiledModel {
  /** @param {Uint8Array} file */
  static async of(file) {
    const { core, environment } = await runtime();
    printed.length = 0;
    const address = core._malloc(file.length);
    core.HEAPU8.set(file, address);
    const model = core.loadModel(environment, address, file.length);
    const options = { accelerator: "wasm", cpuOptions: { numThreads: 1 }, gpuOptions: {}, webNNOptions: {} };
    const compiled = await core.compileModel(environment, model, /** @type {any} */ (options));
    return new CompiledModel({ core, environment }, address, model, compiled);
  }

  /**
   * @param {Runtime} runtime
   * @param {number} address
   * @param {ReturnType<Core["loadModel"]>} model
   * @param {Awaited<ReturnType<Core["compileModel"]>>} compiled
   */
  constructor(runtime, address, model, compiled) {
    this.runtime = runtime;
    this.compiled = compiled;
    const signature = model.getSignature(0);
    this.inputNames = taken(signature.inputNames());
    this.outputNames = taken(signature.outputNames());
    signature.delete();
    this.delete = () => {
      compiled.delete();
      model.delete();
      runtime.core._free(address);
    };
  }

  /**
   * @param {Record<string, Tensor>} inputs
   * @returns {Promise<Record<string, Uint8Array>>} The bytes of each output.
   */
  async run(inputs) {
    const { core } = this.runtime;
    const buffers = this.inputNames.map((name) => this.#buffer(inputs[name]));
    printed.length = 0;
    try {
      const outputs = await this.compiled.run(0, buffers);
      buffers.push(...outputs);
      const contents = outputs.map((output) => {
        const address = output.lock(core.LiteRtTensorBufferLockMode.READ);
        const bytes = core.HEAPU8.slice(address, address + output.packedSize());
        output.unlock();
        return bytes;
      });
      return Object.fromEntries(this.outputNames.map((name, i) => [name, contents[i]]));
    } finally {
      for (const buffer of buffers) buffer.delete();
    }
  }

  /** @param {Tensor} tensor */
  #buffer({ shape, values }) {
    const { core, environment } = this.runtime;
    const sizes = new core.VectorInt32();
    for (const size of shape) sizes.push_back(size);
    const layout = core.LiteRtLayout.create(sizes);
    const type = core.LiteRtRankedTensorType.create(ELEMENT_TYPES[dtypeOf(values)], layout);
    const memory = core.LiteRtTensorBufferType.HOST_MEMORY;
    const buffer = core.LiteRtTensorBuffer.createManaged(environment, memory, type, values.byteLength);
    for (const part of [sizes, layout, type]) part.delete();
    const address = buffer.lock(core.LiteRtTensorBufferLockMode.WRITE);
    core.HEAPU8.set(bytesOf(values), address);
    buffer.unlock();
    return buffer;
  }
}

/** @param {{ size(): number, get(i: number): string | undefined, delete(): void }} vector */
function taken(vector) {
  const items = Array.from({ length: vector.size() }, (_, i) => String(vector.get(i)));
  vector.delete();
  return items;
}
