// Streams any model that `audionnx repair --runtime onnxruntime-web` saved, in a page or in Node.
import { toTensor } from "./tensors.js";

/** @import { InferenceSession, Tensor } from "onnxruntime-web" */
/** @import { Ort, Plain } from "./tensors.js" */
/** @typedef {Record<string, Tensor>} Tensors */
/**
 * @typedef {object} Waveform How a recording reaches the model.
 * @property {string} input
 * @property {number[]} shape With -1 for time.
 * @property {number} sample_rate
 * @property {number | null} chunk New samples in a call, or null for a whole recording.
 * @property {number} context Samples from before the chunk that go in front of it.
 * @property {string[]} lengths Inputs that take the number of samples.
 * @property {string[]} masks Inputs that take a 1 for each sample.
 */
/**
 * @typedef {object} Settings What this class reads of the folder's settings.json.
 * @property {string[]} inputs
 * @property {Record<string, string>} state The output that refills each state input.
 * @property {Record<string, Plain>} initial What each input holds until it is given a value.
 * @property {Waveform | null} waveform
 * @property {string[]} unknown What is not known about feeding it a recording.
 */

export class ModelStream {
  /** @type {Promise<unknown>} */
  #queue = Promise.resolve();
  /** @type {{state: Tensors}} */
  #recording = { state: {} };
  #waiting = new Float32Array(); // the context, then the samples that do not yet fill a chunk

  /**
   * Several streams may share one session.
   * @param {Ort} ort
   * @param {InferenceSession} session
   * @param {Settings} settings
   */
  constructor(ort, session, settings) {
    if (!settings.initial) {
      throw new Error("These settings are not for the web. Repair with --runtime onnxruntime-web.");
    }
    this.ort = ort;
    this.session = session;
    this.settings = settings;
    // The audio has no default: a misspelt name must be an error, and not a call on silence.
    const initial = Object.entries(settings.initial).filter(
      ([name]) => name !== settings.waveform?.input,
    );
    this.initial = Object.fromEntries(initial.map(([name, plain]) => [name, toTensor(ort, plain)]));
    this.reset();
  }

  /** Start a new recording. Calls that are still waiting finish the old one. */
  reset() {
    this.#recording = { state: {} };
    this.#waiting = new Float32Array(this.settings.waveform?.context ?? 0);
  }

  /**
   * One call, with the state carried. You need not wait for one before you start the next.
   * @param {Tensors} feeds
   * @returns {Promise<Tensors>}
   */
  step(feeds) {
    const recording = this.#recording;
    return this.inTurn(async () => {
      const all = { ...this.initial, ...recording.state, ...feeds };
      const outputs = await this.session.run(all);
      const pairs = Object.entries(this.settings.state);
      recording.state = Object.fromEntries(
        pairs.map(([input, output]) => [input, outputs[output]]),
      );
      return outputs;
    });
  }

  /**
   * Runs `call` after every earlier one. Two that overlapped would read the same state, and
   * onnxruntime-web would raise no error.
   * @template T
   * @param {() => Promise<T>} call
   */
  inTurn(call) {
    const result = this.#queue.then(call);
    this.#queue = result.catch(() => {}); // the caller gets the error, and later calls go on
    return result;
  }

  /**
   * Any number of mono samples between -1 and 1, at the model's rate.
   * @param {Float32Array} samples
   * @returns {Promise<Tensors[]>} The outputs for each chunk that they completed.
   */
  async push(samples) {
    const { chunk, context } = this.#waveform();
    if (!(samples instanceof Float32Array) || !samples.every((x) => Math.abs(x) <= 32)) {
      throw new Error("Give a Float32Array between -1 and 1, with no NaN. Divide int16 by 32768.");
    }
    if (chunk === null) return [await this.step(this.feedsFor(samples))];
    const joined = new Float32Array(this.#waiting.length + samples.length);
    joined.set(this.#waiting);
    joined.set(samples, this.#waiting.length);
    const calls = [];
    let start = 0;
    for (; start + context + chunk <= joined.length; start += chunk) {
      calls.push(this.step(this.feedsFor(joined.slice(start, start + context + chunk))));
    }
    this.#waiting = joined.slice(start);
    return Promise.all(calls);
  }

  /** Fills the last chunk with zeros, runs it, and starts a new recording. */
  async finish() {
    const { chunk, context } = this.#waveform();
    const left = this.#waiting.length - context;
    const last = chunk && left ? this.push(new Float32Array(chunk - left)) : [];
    this.reset();
    return last;
  }

  /**
   * The inputs that one call's samples decide.
   * @param {Float32Array} samples The context, then the chunk.
   * @returns {Tensors}
   */
  feedsFor(samples) {
    const { input, shape, lengths, masks } = this.#waveform();
    const { initial } = this.settings;
    const sized = shape.map((size) => (size === -1 ? samples.length : size));
    const { dtype } = initial[input];
    const toInt16 = (/** @type {number} */ x) => Math.min(Math.max(x * 32768, -32768), 32767);
    const data = dtype === "int16" ? samples.map(toInt16) : samples;
    const feeds = { [input]: toTensor(this.ort, { dtype, shape: sized, data }) };
    for (const name of lengths) {
      feeds[name] = toTensor(this.ort, { ...initial[name], data: [samples.length] });
    }
    for (const name of masks) {
      const ones = samples.map(() => 1);
      feeds[name] = toTensor(this.ort, { ...initial[name], shape: sized, data: ones });
    }
    return feeds;
  }

  #waveform() {
    const { waveform, unknown } = this.settings;
    if (!waveform) throw new Error("No input of this model takes a recording. Give it tensors.");
    if (unknown.length)
      throw new Error(`Repair the model again for recordings. ${unknown.join(" ")}`);
    return waveform;
  }
}
