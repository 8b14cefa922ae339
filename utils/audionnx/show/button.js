// Sends files in pieces, because Jupyter silently drops any one message over 10 MB.
const PIECE = 1 << 20;

/** @param {{model: any, el: HTMLElement}} widget */
function render({ model, el }) {
  const [label, input, status] = ["label", "input", "div"].map((tag) =>
    document.createElement(tag),
  );
  if (!(input instanceof HTMLInputElement)) return;
  input.type = "file";
  input.multiple = model.get("multiple");
  label.append(`${model.get("label")} `, input);
  status.role = "status";
  el.className += " audionnx-upload";
  el.append(label, status);

  /** @type {(reply: {outcome: string}) => void} */
  let onReply = () => {};
  model.on("msg:custom", (/** @type {{outcome: string}} */ reply) => onReply(reply));

  /** @param {File} file @returns {Promise<string>} */
  async function send(file) {
    const limit = model.get("limit");
    if (file.size > limit) {
      const [size, most] = [file.size, limit].map((bytes) => Math.ceil(bytes / 1e6));
      return `NOT saved: ${file.name} is too large (${size} MB, and the limit is ${most} MB). Give its path instead.`;
    }
    for (let start = 0; ; start += PIECE) {
      status.textContent = `Sending ${file.name}: ${Math.floor((100 * start) / (file.size || 1))}%. This waits while a cell runs.`;
      const piece = await file.slice(start, start + PIECE).arrayBuffer();
      const reply = new Promise((resolve) => (onReply = resolve));
      model.send({ name: file.name, start, last: start + PIECE >= file.size }, undefined, [piece]);
      const { outcome } = await reply;
      if (outcome) return outcome;
    }
  }

  input.addEventListener("change", async () => {
    input.disabled = true;
    const outcomes = [];
    for (const file of input.files ?? []) {
      outcomes.push(await send(file).catch((error) => `NOT saved: ${error.message}`));
    }
    status.textContent = outcomes.join(" ");
    input.value = "";
    input.disabled = false;
  });
}

export default { render };
