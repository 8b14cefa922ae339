// The half of browser.py that runs in the page.

/** @import { Ort } from "../examples/browser/tensors.js" */

const CALLS_A_TURN = 50; // a page's clock is too coarse to time one call

/**
 * Streams the same chunks through each model, taking turns.
 * @param {Ort} ort
 * @param {string[]} files
 * @param {Float32Array} chunks End to end, each with its context.
 */
export async function race(ort, files, chunks) {
  ort.env.wasm.numThreads = 1;
  const contenders = [];
  for (const file of files) {
    contenders.push({
      session: await ort.InferenceSession.create(file, { logSeverityLevel: 3 }),
      state: /** @type {import("onnxruntime-web").Tensor} */ (
        new ort.Tensor(new Float32Array(256), [2, 1, 128])
      ),
      milliseconds: /** @type {number[]} */ ([]),
      probabilities: /** @type {number[]} */ ([]),
    });
  }
  const inputs = Array.from(
    { length: chunks.length / 576 },
    (_, index) => new ort.Tensor(chunks.slice(576 * index, 576 * (index + 1)), [1, 576]),
  );
  const sr = new ort.Tensor("int64", [16000], []);
  for (let at = 0; at + CALLS_A_TURN <= inputs.length; at += CALLS_A_TURN) {
    for (const one of contenders) {
      /** @type {{}} */
      const rate = one.session.inputNames.includes("sr") ? { sr } : {};
      const start = performance.now();
      for (const input of inputs.slice(at, at + CALLS_A_TURN)) {
        const { output, stateN } = await one.session.run({ input, state: one.state, ...rate });
        one.state = stateN;
        one.probabilities.push(Number(output.data[0]));
      }
      one.milliseconds.push((performance.now() - start) / CALLS_A_TURN);
    }
  }
  return contenders.map(({ milliseconds, probabilities }) => ({ milliseconds, probabilities }));
}
