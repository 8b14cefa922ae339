// Both models run here, off the page's thread. Blocks of samples come in, and results go out.
import { ModelStream } from "./model-stream.js";

/** @import { Tensor } from "onnxruntime-web" */
/** @import { Tensors } from "./model-stream.js" */
/** @import { Ort } from "./tensors.js" */
/** @typedef {{run: number, samples: Float32Array, mistakes: string[]}} Block */
/**
 * @typedef {object} Result
 * @property {number} run
 * @property {Float32Array} samples
 * @property {Float32Array} cleaned The denoiser's output, which is one hop late.
 * @property {number[]} probabilities Of speech, one for each chunk, with the mistakes.
 * @property {number[]} right The same without them.
 * @property {number} milliseconds What the two models took.
 */
/** @typedef {{loaded?: number, ready?: boolean, problem?: string, result?: Result}} Message */

const HOP = 256;
const tell = (/** @type {Message} */ message) => postMessage(message);

/** The page's switches. Your own page needs only ModelStream. */
class MistakenStream extends ModelStream {
  /** @type {string[]} */
  mistakes = [];

  /** @param {Tensors} feeds */
  step(feeds) {
    return super.step(this.mistakes.includes("state") ? { ...this.initial, ...feeds } : feeds);
  }

  /** @param {Float32Array} samples */
  feedsFor(samples) {
    if (this.mistakes.includes("context")) samples.fill(0, 0, this.settings.waveform?.context);
    return super.feedsFor(samples);
  }

  /** @template T @param {() => Promise<T>} call */
  inTurn(call) {
    return this.mistakes.includes("overlap") ? call() : super.inTurn(call);
  }
}

let loaded = 0;

/** A file's bytes, with the progress reported. @param {string} path */
async function download(path) {
  const response = await fetch(path).catch(() => null);
  // Many servers answer for a missing file with their front page, and call that a success.
  if (!response?.ok || response.headers.get("Content-Type")?.includes("text/html")) {
    throw new Error(`${path} did not arrive.`);
  }
  const counter = new TransformStream({
    transform(piece, next) {
      tell({ loaded: (loaded += piece.length) });
      next.enqueue(piece);
    },
  });
  return new Uint8Array(await new Response(response.body?.pipeThrough(counter)).arrayBuffer());
}

/** A folder that `repair` saved. @param {string} folder */
async function downloadModel(folder) {
  const [model, json] = await Promise.all([
    download(`${folder}/model.onnx`),
    download(`${folder}/settings.json`),
  ]);
  return { model, settings: JSON.parse(new TextDecoder().decode(json)) };
}

async function load() {
  /** @type {Promise<Ort>} */
  const script = import(new URL("vendor/ort.wasm.bundle.min.mjs", import.meta.url).href);
  const [ort, wasm, silero, denoiser] = await Promise.all([
    script,
    download("vendor/ort-wasm-simd-threaded.wasm"),
    downloadModel("models/silero"),
    downloadModel("models/denoiser"),
  ]);
  ort.env.wasm.wasmBinary = wasm;
  ort.env.wasm.numThreads = 1; // more need special headers, and do not help models this small
  const sileroSession = await ort.InferenceSession.create(silero.model);
  const denoiserSession = await ort.InferenceSession.create(denoiser.model);
  const streams = {
    right: new ModelStream(ort, sileroSession, silero.settings),
    detector: new MistakenStream(ort, sileroSession, silero.settings),
    denoiser: new MistakenStream(ort, denoiserSession, denoiser.settings),
  };
  // The first call is slow, so it is made before there is audio to fall behind.
  for (const stream of Object.values(streams)) await stream.push(new Float32Array(512));
  return streams;
}

const floats = (/** @type {Tensor} */ tensor) => /** @type {Float32Array} */ (tensor.data);
let currentRun = -1;
/** @type {Float32Array} The second half of the last frame, which the next one overlaps. */
let tail = new Float32Array(HOP);

/** @param {Awaited<ReturnType<typeof load>>} streams @param {Block} block */
async function process(streams, { run, samples, mistakes }) {
  if (run !== currentRun) {
    for (const stream of Object.values(streams)) stream.reset();
    [currentRun, tail] = [run, new Float32Array(HOP)];
  }
  streams.detector.mistakes = streams.denoiser.mistakes = mistakes;

  const start = performance.now();
  const probabilities = (await streams.detector.push(samples)).map(
    ({ output }) => floats(output)[0],
  );
  const frames = (await streams.denoiser.push(samples)).map(({ cleaned }) => floats(cleaned));
  const milliseconds = performance.now() - start;
  const right = (await streams.right.push(samples)).map(({ output }) => floats(output)[0]);

  // Overlap-add: each frame is two hops long.
  const cleaned = new Float32Array(frames.length * HOP);
  for (const [index, frame] of frames.entries()) {
    cleaned.set(
      tail.map((sample, at) => sample + frame[at]),
      index * HOP,
    );
    tail = frame.subarray(HOP);
  }
  tell({ result: { run, samples, cleaned, probabilities, right, milliseconds } });
}

try {
  const streams = await load();
  let queue = Promise.resolve();
  onmessage = (/** @type {MessageEvent<Block>} */ { data }) => {
    queue = queue
      .then(() => process(streams, data))
      .catch((error) => tell({ problem: `The models could not run on this audio. ${error}` }));
  };
  tell({ ready: true });
} catch (error) {
  const advice =
    "Check your connection and reload. If this is your own copy, serve it with " +
    "python examples/browser/serve.py, which adds the models and the runtime.";
  tell({
    problem: `The models could not be loaded. ${error instanceof Error ? error.message : error} ${advice}`,
  });
}
