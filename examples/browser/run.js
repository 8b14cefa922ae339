// What one run of the models has given so far.
import { RATE } from "./audio.js";

/** @import { Result } from "./worker.js" */

export const CHUNK = 512; // samples for each probability
export const BAR = 256; // samples for each bar of the waveform
const KEPT_SAMPLES = 60 * RATE;

export class Run {
  static #count = 0;
  id = Run.#count++;
  /** @type {Result[]} The results for `blocks`. */
  kept = [];
  /** @type {number[]} */
  probabilities = [];
  /** @type {number[]} */
  right = [];
  /** @type {{samples: number[], cleaned: number[]}} */
  peaks = { samples: [], cleaned: [] };
  hasMistakes = false;
  waiting = 0; // blocks that the worker has not answered yet
  length = 0;
  milliseconds = 0;

  /** @param {Float32Array[]} blocks Audio to replay. A live run starts with none. */
  constructor(blocks = []) {
    this.blocks = blocks;
    this.unsent = [...blocks];
  }

  /** The first minute of live audio is kept, for a switch to replay. @param {Float32Array} samples */
  keep(samples) {
    if (this.blocks.length * samples.length < KEPT_SAMPLES) this.blocks.push(samples);
    return samples;
  }

  /** @param {Result} result */
  add(result) {
    if (this.kept.length < this.blocks.length) this.kept.push(result);
    this.waiting--;
    this.length += result.samples.length;
    this.milliseconds += result.milliseconds;
    this.probabilities.push(...result.probabilities);
    this.right.push(...result.right);
    for (let at = 0; at < result.samples.length; at += BAR) {
      this.peaks.samples.push(Math.max(...result.samples.subarray(at, at + BAR).map(Math.abs)));
      this.peaks.cleaned.push(Math.max(...result.cleaned.subarray(at, at + BAR).map(Math.abs)));
    }
  }

  /** The share of chunks on which the mistakes turn speech into silence, or silence into speech. */
  get changed() {
    const differing = this.right.filter(
      (p, index) => p >= 0.5 !== this.probabilities[index] >= 0.5,
    );
    return differing.length / this.right.length;
  }

  toJSON() {
    const probabilities = this.kept.flatMap((result) => result.probabilities);
    return {
      format: "audionnx-live-page",
      version: 1,
      sample_rate: RATE,
      samples: this.kept.flatMap((result) => [...result.samples]),
      cleaned: this.kept.flatMap((result) => [...result.cleaned]),
      probabilities,
      segments: findSegments(probabilities),
    };
  }
}

/**
 * Stretches of speech in samples, with the settings of Silero's authors, less their padding.
 * @param {number[]} probabilities
 * @returns {[number, number][]}
 */
export function findSegments(probabilities) {
  const [shortestPause, shortestSpeech] = [0.1 * RATE, 0.25 * RATE];
  /** @type {[number, number][]} */
  const found = [];
  /** @type {number | null} */
  let start = null;
  /** @type {number | null} */
  let quietSince = null;
  for (const [index, probability] of probabilities.entries()) {
    const now = index * CHUNK;
    if (probability >= 0.5) {
      start ??= now;
      quietSince = null;
    } else if (probability < 0.35 && start !== null) {
      quietSince ??= now;
      if (now - quietSince >= shortestPause) {
        found.push([start, quietSince]);
        start = quietSince = null;
      }
    }
  }
  if (start !== null) found.push([start, probabilities.length * CHUNK]);
  return found.filter(([from, to]) => to - from > shortestSpeech);
}
