// A keras_fed worker for web pages. It trains the server's Keras model on data that stays in the page.

import { Connection } from "./connection.js";
import { CodedError, notLoaded } from "./errors.js";
import { examplesOf } from "./examples.js";
import { encode } from "./message.js";
import { newName } from "./secrets.js";

/** @import { News, Settings } from "./thread.js" */
/** @typedef {import("./examples.js").Data} Data */

/**
 * @typedef {object} Options
 * @property {string} url The address of the task store.
 * @property {string} token What `keras-fed token` printed for this client.
 * @property {Data | null} data
 * @property {Data | null} [validationData] For a server that validates on `store.clients(validation=True)`.
 * @property {number} [minExamples] A task that would use fewer distinct examples is declined. The default is 20,
 *   or all that the page has if those are fewer.
 * @property {number} [seed] Makes shuffling and dropout repeatable, and known to the store. Without it they are secret.
 * @property {number} [patience] Seconds to keep trying while the store is out of reach. The default is 3,600.
 * @property {boolean} [insecure] Allows plain HTTP to an address other than loopback.
 * @property {AbortSignal} [signal] Stops the worker.
 * @property {(progress: Progress) => void} [onProgress]
 */

/**
 * @typedef {object} Progress
 * @property {"joined" | "working" | "done" | "declined" | "failed" | "unreachable"} state
 * @property {string | undefined} client The id that the token stands for, once the store has said it.
 * @property {number} bytesSent So far.
 * @property {number} bytesReceived So far.
 * @property {string} [run] The id of the run that the task belongs to.
 * @property {"train" | "evaluate" | "reconstruct" | "reads"} [kind]
 * @property {number} [round] From 1, as in the server's progress line. Any task but training follows that round.
 * @property {number} [examples]
 * @property {number} [loss] On this page's examples, over the task's last epoch.
 * @property {LocalWeight[]} [localWeights] In the order of `model.weights`.
 * @property {string} [message] Why a task was declined or has failed, or why the store is out of reach.
 */

/**
 * @typedef {object} LocalWeight Until the page has trained it, it has neither `values` nor `rows`.
 * @property {string} name
 * @property {number[]} shape
 * @property {Float32Array} [values] In row-major order.
 * @property {Map<number, Float32Array>} [rows] In place of `values` if `fed.summary()` lists the weight as sparse: the
 *   rows that were trained.
 */

/**
 * Does the store's tasks on a thread of its own. It rejects if the data is wrong, and with an error that has a `code`
 * if the store refuses the worker or stays out of reach.
 * @param {Options} options
 * @returns {Promise<"closed" | "stopped">} Whether the store has ended the run, or `signal` the worker.
 */
export async function runWorker({ signal, onProgress, ...options }) {
  const settings = checked(options);
  if (signal?.aborted) return "stopped";
  const listening = new AbortController();
  let leave = () => {};
  try {
    return await new Promise((resolve, reject) => {
      const join = () => (leave = start(settings, { onProgress, onClosed: () => resolve("closed"), onError: reject }));
      signal?.addEventListener("abort", () => resolve("stopped"), { signal: listening.signal });
      addEventListener("pagehide", () => leave(), { signal: listening.signal });
      addEventListener("pageshow", ({ persisted }) => persisted && join(), { signal: listening.signal });
      join();
    });
  } finally {
    listening.abort();
    leave();
  }
}

/**
 * Starts a thread that joins the store. Returns a function that stops it and leaves, so that no round waits for it.
 * @param {Settings} settings
 * @param {{ onProgress: Options["onProgress"], onClosed: () => void, onError: (error: unknown) => void }} listeners
 */
function start(settings, { onProgress, onClosed, onError }) {
  const thread = new Worker(new URL("./thread.js", import.meta.url), { type: "module", name: "keras_fed" });
  // The page names its session, so that it can leave while its `join` is still on the way.
  const session = newName();
  let hasEnded = false;
  const fix = "Serve all that `keras-fed browser` writes, from the page's own origin.";
  thread.onerror = () => notLoaded("The worker", new URL(import.meta.url), fix).then(onError);
  thread.onmessage = (/** @type {MessageEvent<News>} */ { data: news }) => {
    if ("progress" in news) return onProgress?.(news.progress);
    hasEnded = true;
    if (news.code === "closed") onClosed();
    else onError(news.code ? new CodedError(news.code, news.error.message) : news.error);
  };
  thread.postMessage({ settings, session });
  return () => {
    thread.terminate();
    if (!hasEnded) new Connection(settings).once("leave", encode({ session }), { keepalive: true }).catch(() => {});
    hasEnded = true;
  };
}

/**
 * @param {Omit<Options, "signal" | "onProgress">} options
 * @returns {Settings}
 */
function checked({ url, token, data, validationData, minExamples, seed, patience = 3600, insecure, ...others }) {
  for (const name in others) throw new TypeError(`runWorker has no option \`${name}\`.`);
  const address = /^https?:\/\//.test(url) ? new URL(url) : undefined;
  if (!address) throw new TypeError(`\`url\` must be that of the store, such as "https://example.org:8470".`);
  if (address.protocol === "http:" && !insecure && !/^(localhost|127(\.\d+){3}|\[::1\])$/.test(address.hostname)) {
    throw new TypeError(`Without TLS, the token and updates can be read on the way to ${url}. Use https.`);
  }
  if (typeof token !== "string" || !/^[!-~]+$/.test(token.trim())) {
    throw new TypeError("`token` must be the text that `keras-fed token` printed for this client.");
  }
  if (minExamples !== undefined && !(Number.isInteger(minExamples) && minExamples >= 1)) {
    throw new TypeError(`\`minExamples\` must be a whole number from 1. Received: ${minExamples}.`);
  }
  if (seed !== undefined && !(Number.isSafeInteger(seed) && seed >= 0)) {
    throw new TypeError(`\`seed\` must be a whole number from 0. Received: ${seed}.`);
  }
  if (!(patience >= 0)) throw new TypeError(`\`patience\` must be a number of seconds. Received: ${patience}.`);
  if (data === undefined)
    throw new TypeError("`data` is missing. Pass { x, y }, or null for a page that only validates.");
  const examples = { data: examplesOf(data, "data"), validation_data: examplesOf(validationData, "validationData") };
  return { url: String(url).replace(/\/+$/, ""), token: token.trim(), patience, minExamples, seed, examples };
}
