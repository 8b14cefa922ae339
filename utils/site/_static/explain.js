// The box that takes a whole error message. It matches as audionnx/tools/explain.py does.

/** @typedef {{cause: string, fix: string, chapter: number, section: string, url: string}} Cause */
/** @typedef {{says: string[], general: boolean, causes: Cause[]}} KnownError */

/** @param {string} message @param {string} words */
function holds(message, words) {
  let rest = message.replace(/\s/g, "").toLowerCase();
  for (const part of words.replaceAll(" ", "").toLowerCase().split("…")) {
    const at = rest.indexOf(part);
    if (at < 0) return false;
    rest = rest.slice(at + part.length);
  }
  return true;
}

/** @param {string} message @param {KnownError[]} errors */
function explain(message, errors) {
  const found = errors
    .map((error) => ({ ...error, words: error.says.find((words) => holds(message, words)) }))
    .filter((error) => error.words);
  const exact = found.filter((error) => !error.general);
  return exact.length ? exact : found.slice(0, 1);
}

/** @param {string} tag @param {(Node | string)[]} children */
function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

/** @param {Cause} one */
function listItem(one) {
  const parts = `${one.cause} ${one.fix} `.split("`");
  const link = element("a", `Chapter ${one.chapter}: ${one.section.replaceAll("`", "")}`);
  link.setAttribute("href", document.documentElement.dataset.content_root + one.url);
  return element("li", ...parts.map((part, i) => (i % 2 ? element("code", part) : part)), link);
}

/** @param {string} message */
function answers(message) {
  const errors = /** @type {KnownError[]} */ (Reflect.get(window, "KNOWN_ERRORS"));
  return explain(message, errors).flatMap((error) => [
    element("p", "The message says ", element("code", String(error.words))),
    element("ul", ...error.causes.map(listItem)),
  ]);
}

document.addEventListener("DOMContentLoaded", () => {
  const [box, output] = ["#error-message", "#error-answers"].map((id) =>
    document.querySelector(id),
  );
  if (box instanceof HTMLTextAreaElement && output) {
    box.addEventListener("input", () => {
      const found = answers(box.value);
      const unknown =
        "This message is not in the index. Check that you pasted all of it. " +
        "Chapters 9 and 10 show how to find the cause of any error from a model.";
      output.replaceChildren(...(found.length || !box.value.trim() ? found : [unknown]));
    });
  }
  // The site's own search wants every word on one page, so it finds nothing for a real message.
  const query = new URLSearchParams(location.search).get("q");
  if (query) document.querySelector("#search-results")?.before(...answers(query));
});
