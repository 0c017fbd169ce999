// The worker's own thread: joins the store, and does its tasks until it closes.

import { Connection, Refusal } from "./connection.js";
import { CodedError } from "./errors.js";
import { countAmong } from "./examples.js";
import { FailedCheck, Program } from "./program.js";
import { runtime } from "./runtime.js";
import { epochsOf } from "./schedule.js";
import { withSecretSeeds } from "./secrets.js";
import { noState, States, withoutWeights } from "./states.js";
import { Work } from "./task.js";

/** @import { Examples } from "./examples.js" */
/** @import { LocalWeight, Progress } from "./keras-fed-worker.js" */
/** @import { Message } from "./message.js" */
/** @import { State } from "./states.js" */
/** @import { Call, Frozen, Task } from "./task.js" */
/** @typedef {Record<Task["data"], Examples>} AllData */
/** @typedef {{ progress: Progress } | { error: Error, code?: string }} News */
/** @typedef {{ result: Message, progress: Partial<Progress> }} Outcome */

/**
 * @typedef {object} Settings The options of `runWorker`, checked.
 * @property {string} url
 * @property {string} token
 * @property {number} patience
 * @property {number} [minExamples]
 * @property {number} [seed]
 * @property {AllData} examples
 */

const FEWEST_EXAMPLES = 20;
const NOT_FINITE = "Its update is not finite. Look for NaN in its data, or lower the learning rate.";

/** @param {News} news */
const tell = (news) => postMessage(news);

class WorkerLoop {
  #settings;
  #session;
  #connection;
  /** @type {Progress["state"] | undefined} The last state that was reported. */
  #state;
  /** @type {Record<string, any>} The store's last answer to `join`. */
  #joined = {};
  /** @type {Record<string, Program>} The latest program for each kind of task. */
  #programs = {};
  /** @type {Frozen} */
  #frozen = new Map();

  /**
   * @param {Settings} settings
   * @param {string} session
   */
  constructor(settings, session) {
    this.#settings = settings;
    this.#session = session;
    this.#connection = new Connection(settings, (message) => this.#report({ state: "unreachable", message }));
  }

  /** Joins the store and does its tasks. It ends only by throwing, also when the store closes. */
  async run() {
    await runtime(); // before joining, so that no round waits for the download
    const { examples, seed } = this.#settings;
    const forms = { data: examples.data.form, validation_data: examples.validation_data.form };
    const introduction = { page: true, session: this.#session, seed, ...forms };
    while (true) {
      this.#joined = (await this.#connection.call("join", introduction)).fields;
      this.#report({ state: "joined" });
      while (await this.#next());
    }
  }

  /** Polls once, does the task if there is one, and returns whether the store still knows this worker. */
  async #next() {
    try {
      const { fields } = await this.#connection.call("poll", { session: this.#session });
      if (fields.lease) await this.#take(/** @type {Task} */ (fields));
      else if (this.#state === "unreachable") this.#report({ state: "joined" });
    } catch (error) {
      if (!(error instanceof Refusal) || !["stale", "unknown", "not_finite"].includes(error.code)) throw error;
      if (error.code === "unknown") return false;
      this.#report({ state: "failed", message: error.message });
    }
    return true;
  }

  /** @param {Task} task */
  async #take(task) {
    const about = { run: task.run, kind: task.kind, round: task.round + Number(task.kind === "train") };
    /** @type {Call} */
    const call = (path, ...message) => this.#connection.call(`tasks/${task.lease}/${path}`, ...message);
    const renew = () => this.#connection.once(`tasks/${task.lease}/renew`).catch(() => {});
    const renewing = setInterval(renew, (1000 * this.#joined.lease_seconds) / 4);
    try {
      this.#report({ ...about, state: "working" });
      const { result, progress } = await this.#perform(task, call).catch(async (error) => {
        if (error instanceof FailedCheck) return withoutUpdate("failed", error.message);
        if (!(error instanceof Refusal)) {
          // The error's own text is not sent, since it can quote the data.
          await call("result", { error: "It has failed, and the page was told why", leaving: true }).catch(() => {});
        }
        throw error;
      });
      await call("result", result.fields, result.tensors);
      this.#report({ ...about, state: "done", ...progress });
    } finally {
      clearInterval(renewing);
    }
  }

  /**
   * @param {Task} task
   * @param {Call} call
   * @returns {Promise<Outcome>}
   */
  async #perform(task, call) {
    const { minExamples, seed, examples: all, url } = this.#settings;
    const examples = all[task.data];
    const fields = { examples: examples.size };
    if (!examples.size) return { result: { fields, tensors: {} }, progress: fields };
    if (!task.page) return withoutUpdate("declined", "it has joined with other data since this task began");
    if (task.data === "validation_data" && ["train", "reconstruct"].includes(task.kind)) {
      return withoutUpdate("declined", "the task would train on its validation data");
    }
    if (seed === undefined) task = { ...task, page: withSecretSeeds(task.page) };
    const epochs = epochsOf(examples.size, task);
    const fewest = minExamples ?? Math.min(FEWEST_EXAMPLES, countAmong(examples, examples.weights.keys()));
    if (fewest > 1 && countAmong(examples, epochs[0].flat()) < fewest) {
      const which = minExamples ? " (`minExamples`)" : ", and not all of them";
      const reason = `the task would use fewer than ${minExamples ?? FEWEST_EXAMPLES} distinct examples${which}`;
      return withoutUpdate("declined", reason);
    }

    const program = await this.#programFor(task, call);
    const work = new Work(task, program, examples, epochs);
    const rows = await work.findRows();
    if (task.kind === "reads") return { result: { fields, tensors: rows }, progress: fields };
    const states = new States({ run: task.run, client: this.#joined.client, url });
    const { start, keep } = task.local_weights;
    const kept = start === null ? noState() : await states.get(start);
    if (!kept && task.kind === "evaluate" && program.weights.some(({ local }) => local)) {
      return withoutUpdate("declined", "it has lost its local weights, and has not trained new ones");
    }
    const state = !kept ? noState() : task.kind === "reconstruct" ? withoutWeights(kept) : kept;
    await work.fetch(call, state, this.#frozen);
    const loss = await work.takeSteps();
    if (!work.isFinite()) return withoutUpdate("failed", NOT_FINITE);

    const after = task.kind === "evaluate" ? undefined : work.stateAfter(state);
    const local_version = after && (await states.put(after, keep));
    const lost_state = !kept && task.kind === "train";
    const progress = { ...fields, loss, localWeights: localWeights(program, after ?? state) };
    return { result: { fields: { ...fields, local_version, lost_state }, tensors: work.update() }, progress };
  }

  /** @type {(task: Task, call: Call) => Promise<Program>} */
  async #programFor({ kind, page }, call) {
    if (this.#programs[kind]?.version !== page.program) {
      const fetched = new Program(page.program, await call("program"));
      this.#programs[kind]?.delete();
      this.#programs[kind] = fetched;
    }
    return this.#programs[kind];
  }

  /** @param {Partial<Progress> & Pick<Progress, "state">} progress */
  #report(progress) {
    this.#state = progress.state;
    tell({ progress: { client: this.#joined.client, ...this.#connection.traffic, ...progress } });
  }
}

/** @type {(state: "declined" | "failed", message: string) => Outcome} */
function withoutUpdate(state, message) {
  const fields = { error: message, declined: state === "declined" };
  return { result: { fields, tensors: {} }, progress: { state, message } };
}

/** @type {(program: Program, state: State) => LocalWeight[]} */
function localWeights({ weights }, { whole, tables }) {
  return weights.flatMap(({ name, shape, local }, i) => {
    return local ? [{ name, shape, values: whole[`weight.${i}`]?.values, rows: tables[i]?.rows }] : [];
  });
}

onmessage = ({ data: { settings, session } }) =>
  new WorkerLoop(settings, session).run().catch((error) => {
    const code = error instanceof CodedError ? error.code : undefined; // it would be lost on the way to the page
    if (!(error instanceof Refusal)) tell({ error, code });
    else tell({ error: new Error(`The store at ${settings.url} refused this worker. ${error.message}`), code });
  });
