// Reads and changes the shapes of a LiteRT model's inputs and outputs in its file. The numbers are those of fields in
// LiteRT's schema.fbs.

/**
 * @typedef {object} Port An input or output.
 * @property {string} name
 * @property {number} type LiteRT's `TensorType`.
 * @property {number[]} declared Its shape, with -1 for a size that varies.
 * @property {(shape: number[]) => void} resize Writes another shape of the same rank into the file.
 */

/** @param {Uint8Array} bytes */
function reader(bytes) {
  const view = new DataView(bytes.buffer, bytes.byteOffset, bytes.byteLength);
  /** @param {number} at */
  const integer = (at) => view.getInt32(at, true);
  /** @param {number} at */
  const target = (at) => at + integer(at);

  /** @type {(table: number, number: number) => number} Where a field lies, or 0 if it has its default. */
  const field = (table, number) => {
    const layout = table - integer(table);
    const offset = 4 + 2 * number < view.getUint16(layout, true) ? view.getUint16(layout + 4 + 2 * number, true) : 0;
    return offset && table + offset;
  };
  /** @type {(at: number) => number[]} Where the entries of a vector lie. */
  const entries = (at) => (at ? Array.from({ length: integer(target(at)) }, (_, i) => target(at) + 4 + 4 * i) : []);
  /** @type {(table: number, number: number) => number[]} */
  const tables = (table, number) => entries(field(table, number)).map(target);

  if (new TextDecoder().decode(bytes.subarray(4, 8)) !== "TFL3") throw new Error("The file is not a LiteRT model.");
  return { view, integer, target, field, entries, tables, model: target(0) };
}

/**
 * Returns a copy of a model that runs on LiteRT's own kernels. LiteRT.js hands ops to XNNPACK, which keeps some of the
 * sizes in the file even if the inputs have others. It spares only graphs whose names begin with "VALIDATION:".
 * @param {Uint8Array} bytes
 */
export function withoutXnnpack(bytes) {
  const name = new TextEncoder().encode("VALIDATION:keras_fed");
  const end = 4 * Math.ceil(bytes.length / 4);
  const copy = new Uint8Array(end + 4 + name.length + 1);
  copy.set(bytes);
  copy.set(name, end + 4);
  const { view, field, tables, model } = reader(copy);
  view.setInt32(end, name.length, true);
  for (const at of tables(model, 2).map((graph) => field(graph, 4))) if (at) view.setInt32(at, end - at, true);
  return copy;
}

/**
 * Returns the inputs and outputs of the model's first signature.
 * @param {Uint8Array} bytes
 * @returns {{ inputs: Port[], outputs: Port[] }}
 */
export function portsOf(bytes) {
  const { view, integer, target, field, entries, tables, model } = reader(bytes);
  const [signature] = tables(model, 7);
  const tensors = tables(tables(model, 2)[field(signature, 4) && integer(field(signature, 4))], 0);

  /** @type {(entry: number) => Port} */
  const port = (entry) => {
    const text = target(field(entry, 0));
    const tensor = tensors[field(entry, 1) && integer(field(entry, 1))];
    const sizes = entries(field(tensor, 0));
    return {
      name: new TextDecoder().decode(bytes.subarray(text + 4, text + 4 + integer(text))),
      type: field(tensor, 1) && view.getInt8(field(tensor, 1)),
      declared: (field(tensor, 7) ? entries(field(tensor, 7)) : sizes).map(integer),
      resize: (shape) => sizes.forEach((at, axis) => view.setInt32(at, shape[axis], true)),
    };
  };
  return { inputs: tables(signature, 0).map(port), outputs: tables(signature, 1).map(port) };
}
