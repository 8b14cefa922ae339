// The audio thread only gathers samples. It has no time for a model, and cannot load one.

// 128 ms. A block holds several chunks, which is what lets the page overlap its calls on purpose.
// For the least delay in your own page, make it one chunk.
const BLOCK = 2048;
const SILENCE = new Float32Array(128);

class Tap extends AudioWorkletProcessor {
  block = new Float32Array(BLOCK);
  filled = 0;

  /** @param {Float32Array[][]} inputs By input, then by channel. A source that has ended has none. */
  process([[samples = SILENCE]]) {
    for (const sample of samples) {
      this.block[this.filled++] = sample;
      if (this.filled === BLOCK) {
        this.port.postMessage(this.block);
        this.filled = 0;
      }
    }
    return true;
  }
}

registerProcessor("tap", Tap);
