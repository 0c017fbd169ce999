// Errors that a page can tell apart by their `code`.

export class CodedError extends Error {
  /**
   * @param {string} code
   * @param {string} message
   */
  constructor(code, message) {
    super(message);
    this.code = code;
  }
}

/**
 * Says why a file did not load. A browser reports a site that is down as it does a missing file, so this asks again.
 * @param {string} what
 * @param {URL} url
 * @param {string} fix For a site that answers.
 * @returns {Promise<Error>}
 */
export function notLoaded(what, url, fix) {
  return fetch(url, { method: "HEAD", mode: "no-cors", cache: "no-store" }).then(
    () => new Error(`${what} did not load from ${url}. ${fix}`),
    () => new CodedError("unreachable", `${what} did not load, because ${url.origin} cannot be reached.`),
  );
}
