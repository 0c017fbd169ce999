// The worker's calls to the store, which are made again while the store is out of reach.

import { CodedError } from "./errors.js";
import { decode, encode } from "./message.js";

/** @import { Message } from "./message.js" */

const VERSION = 2; // of the protocol
const FIRST_PAUSE = 100;
const LONGEST_PAUSE = 4000; // the store waits 5 s for its workers when it closes
const TIMEOUT = 60_000; // until an answer begins, plus the time that the upload takes at 10 kB/s

/** An answer of the store other than success. */
export class Refusal extends CodedError {}

/** A failure that may be temporary, so that the call is worth repeating. */
class Unreachable extends Error {}

export class Connection {
  /** The size of the bodies of all requests and answers so far. */
  traffic = { bytesSent: 0, bytesReceived: 0 };
  #hasAnswered = false;
  #settings;
  #root;
  #onTrouble;

  /**
   * @param {{ url: string, token: string, patience: number }} settings
   * @param {(trouble: string) => void} onTrouble
   */
  constructor(settings, onTrouble = () => {}) {
    this.#settings = settings;
    this.#root = `${settings.url}/v${VERSION}/`;
    this.#onTrouble = onTrouble;
  }

  /**
   * Makes a request, and repeats it while the store is out of reach. Throws the store's `Refusal`.
   * Repeating is safe, since a result counts only under its lease.
   * @param {string} path
   * @param {Message["fields"]} [fields]
   * @param {Message["tensors"]} [tensors]
   * @returns {Promise<Message>} It has no fields if the answer has no body.
   */
  async call(path, fields = {}, tensors = {}) {
    const { url, patience } = this.#settings;
    const body = encode(fields, tensors);
    for (let tries = 1, since = 0; ; tries++) {
      try {
        return await this.once(path, body);
      } catch (error) {
        if (!(error instanceof Unreachable)) throw error;
        if (tries === 1) this.#onTrouble(`Waiting for the store at ${url}. ${error.message}`);
        if (error.cause && !this.#hasAnswered) await this.#checkOrigin();
        since ||= Date.now();
        if (Date.now() - since >= 1000 * patience) {
          throw new CodedError(
            "unreachable",
            `The store at ${url} has been out of reach for ${patience} s. ${error.message} Check the address and ` +
              "that the server runs, or raise `patience`.",
          );
        }
      }
      const pause = Math.min(FIRST_PAUSE * 2 ** (tries - 1), LONGEST_PAUSE);
      await new Promise((resolve) => setTimeout(resolve, pause * (0.5 + Math.random() / 2)));
    }
  }

  /**
   * @param {string} path
   * @param {Uint8Array<ArrayBuffer>} [body]
   * @param {RequestInit} [options]
   * @returns {Promise<Message>}
   */
  async once(path, body = new Uint8Array(), options = {}) {
    const { token } = this.#settings;
    const late = new AbortController();
    const timer = setTimeout(() => late.abort(), TIMEOUT + body.length / 10);
    const request = { method: "POST", headers: { Authorization: `Bearer ${token}` }, body, signal: late.signal };
    let response, content;
    try {
      response = await fetch(this.#root + path, { ...request, redirect: "error", credentials: "omit", ...options });
      clearTimeout(timer);
      content = await response.arrayBuffer();
    } catch (cause) {
      clearTimeout(timer);
      throw new Unreachable("It does not answer.", { cause });
    }
    this.#hasAnswered = true;
    this.traffic.bytesSent += body.length;
    this.traffic.bytesReceived += content.byteLength;
    if (response.ok) return response.status === 204 ? { fields: {}, tensors: {} } : decode(content);
    const refusal = refusalIn(content, response.status);
    throw response.status >= 500 || [408, 429].includes(response.status) ? new Unreachable(refusal.message) : refusal;
  }

  /**
   * Throws if the store refuses this page's origin. A browser hides why a request has failed, so this compares two:
   * if only the one that asks to read the answer fails, the cause is the origin.
   */
  async #checkOrigin() {
    /** @param {RequestMode} mode */
    const reaches = (mode) =>
      fetch(this.#root, { method: "POST", mode, signal: AbortSignal.timeout(TIMEOUT) }).then(
        () => true,
        () => false,
      );
    // The third request rules out a server that has stopped since the first.
    if ((await reaches("no-cors")) && !(await reaches("cors")) && (await reaches("no-cors"))) {
      throw new CodedError(
        "bad_origin",
        `The server at ${this.#settings.url} does not let this page call it. Add "${location.origin}" to the ` +
          "store's `browser_origins`. If a proxy is in front of the store, check that the store runs.",
      );
    }
  }
}

/**
 * Returns advice to upgrade the server, if its refusal shows an older protocol. An old store cannot give that itself.
 * @param {string} message
 */
function olderStore(message) {
  const version = Number(/^This store speaks version (\d+) /.exec(message)?.[1]);
  if (!(version < VERSION)) return undefined;
  return (
    `This store speaks version ${version} of the keras_fed protocol, and the worker version ${VERSION}. ` +
    "Upgrade keras_fed on the server."
  );
}

/**
 * @param {ArrayBuffer} content
 * @param {number} status
 */
function refusalIn(content, status) {
  try {
    const { code, message } = JSON.parse(new TextDecoder().decode(content));
    if (typeof code === "string") return new Refusal(code, (code === "no_route" && olderStore(message)) || message);
  } catch {
    // The body is not the store's JSON. It may be a proxy's error page.
  }
  return new Refusal("foreign", `Something other than a store answered, with status ${status}. Check \`url\`.`);
}
