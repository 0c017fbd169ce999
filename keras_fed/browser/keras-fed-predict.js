// Predicts with a file from `fed.export(format="litert")`. Unlike the classes of LiteRT.js, it takes sparse inputs,
// int64, and batches of any size.

import { columnOf } from "./arrays.js";
import { notLoaded } from "./errors.js";
import { portsOf, withoutXnnpack } from "./flatbuffer.js";
import { CompiledModel, complaints, runtime } from "./runtime.js";
import { cast, fromBytes, sizeOf } from "./tensors.js";

/** @import { ArrayData, Column } from "./arrays.js" */
/** @import { Port } from "./flatbuffer.js" */
/** @import { Dtype, Tensor } from "./tensors.js" */

/** @type {Record<number, Dtype>} By LiteRT's `TensorType`. */
const DTYPES = { 0: "float32", 2: "int32", 4: "int64" };

/**
 * Loads LiteRT.js and a model, and returns a function that predicts. It rejects if either does not load.
 * @param {string | URL} url
 * @returns {Promise<(inputs: Record<string, ArrayData>) => Promise<Record<string, Tensor>>>} Inputs and outputs go by
 *   their names in the export.
 */
export async function loadModel(url) {
  const [content] = await Promise.all([contentOf(new URL(new Request(url).url)), runtime()]);
  const file = withoutXnnpack(new Uint8Array(content));
  const ports = portsOf(file);
  for (const { name, type } of [...ports.inputs, ...ports.outputs]) {
    if (!DTYPES[type]) throw new TypeError(`The model's ${name} is not float32, int32 or int64.`);
  }
  /** @type {{ shapes: string, model: CompiledModel } | undefined} */
  let last;
  let keepsOutputs = false;

  /** @param {Record<string, ArrayData>} given */
  async function predict(given) {
    const columns = Object.entries(given).map(([name, array]) => columnOf(array, name));
    const wanted = columns[0]?.shape[0];
    // LiteRT.js takes no empty tensors, so a sparse input without entries gets one, in an example that is dropped.
    const batchSize = wanted + Number(columns.some(({ indices }) => indices?.length === 0));
    if (batchSize > wanted && ports.outputs.some(({ declared }) => declared[0] >= 0)) {
      throw new TypeError("A sparse input without any entries needs a model that was exported without `batch_size`.");
    }
    const inputs = inputsFor(ports.inputs, batchSize > wanted ? columns.map(withOneMoreExample) : columns);
    const shapes = JSON.stringify([batchSize, ...ports.inputs.map(({ name }) => inputs[name].shape)]);
    if (last?.shapes !== shapes) {
      last?.model.delete();
      last = undefined;
      for (const port of ports.inputs) port.resize(inputs[port.name].shape);
      for (const port of ports.outputs) port.resize(outputShape(port, batchSize));
      last = { shapes, model: await CompiledModel.of(file) };
    }
    const { model } = last;
    const run = () =>
      model.run(inputs).then(
        (bytes) => (complaints() ? undefined : bytes),
        () => undefined,
      );
    const bytes = await run();
    if (!bytes) {
      model.delete();
      last = undefined;
      throw new Error(`LiteRT could not run the model on these inputs. ${complaints()}`);
    }
    // An output that its op sizes while it runs comes back as zeros. That shows only when the next run fails.
    if (!(keepsOutputs ||= Boolean(await run()))) {
      throw new Error(`LiteRT.js would lose an output of ${url}. Export it again, with keras_fed 0.2 or later.`);
    }
    return Object.fromEntries(
      ports.outputs.map((port) => {
        const shape = outputShape(port, wanted);
        return [port.name, { shape, values: fromBytes(bytes[port.name], DTYPES[port.type]).slice(0, sizeOf(shape)) }];
      }),
    );
  }

  /** @type {Promise<unknown>} Calls take turns, since each may compile the model again. */
  let previous = Promise.resolve();
  return (given) => {
    const result = previous.then(() => predict(given));
    previous = result.catch(() => {});
    return result;
  };
}

/** @param {URL} url */
async function contentOf(url) {
  const response = await fetch(url).catch(() => undefined);
  const content = response?.ok && (await response.arrayBuffer().catch(() => undefined));
  if (content) return content;
  const fix = response ? `Its server answered with status ${response.status}.` : "Serve it from the page's origin.";
  throw await notLoaded("The model", url, fix);
}

/** @type {(port: Port, batchSize: number) => number[]} */
function outputShape({ name, declared }, batchSize) {
  if (declared.includes(-1, 1)) throw new TypeError(`Only the batch size of the model's ${name} may vary.`);
  return declared.map((size) => (size < 0 ? batchSize : size));
}

/** @type {(column: Column, at: number, all: Column[]) => Column} */
function withOneMoreExample(column, _, [first]) {
  const {
    shape: [size, ...rest],
    values,
    indices,
  } = column;
  if (size !== first.shape[0]) return column; // the batch's examples share it
  const added = indices ? [0] : values.subarray(0, sizeOf(rest));
  return {
    ...column,
    shape: [size + 1, ...rest],
    values: Float64Array.from([...values, ...added]),
    indices: indices && Float64Array.from([...indices, size, ...rest.map(() => 0)]),
  };
}

/**
 * A sparse input `words` is `words_indices`, `words_values` and `words_shape` in the export.
 * @param {Port[]} ports
 * @param {Column[]} columns
 */
function inputsFor(ports, columns) {
  /** @type {Record<string, Tensor>} */
  const inputs = {};
  for (const { name, shape, values, indices } of columns) {
    if (indices) {
      inputs[`${name}_indices`] = { shape: [values.length, shape.length], values: indices };
      inputs[`${name}_values`] = { shape: [values.length], values };
      inputs[`${name}_shape`] = { shape: [shape.length], values: Float64Array.from(shape) };
    } else {
      inputs[name] = { shape, values };
    }
  }
  const [wanted, found] = [ports.map(({ name }) => name).sort(), Object.keys(inputs).sort()].map((names) =>
    names.join(", "),
  );
  if (wanted !== found) throw new TypeError(`The model takes ${wanted}, but got ${found}.`);
  for (const { name, type, declared } of ports) {
    const { shape, values } = inputs[name];
    if (shape.length !== declared.length || declared.some((size, axis) => size >= 0 && size !== shape[axis])) {
      throw new TypeError(`${name} has the shape [${shape}], but the model takes [${declared}], where -1 is any size.`);
    }
    if (DTYPES[type] !== "float32" && !values.every(Number.isInteger)) {
      throw new TypeError(`${name} has fractions or NaN, but the model takes whole numbers there.`);
    }
    inputs[name] = { shape, values: cast(values, DTYPES[type]) };
  }
  return inputs;
}
