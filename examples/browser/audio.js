// Audio in and out, at the models' rate. The browser does the resampling.

export const RATE = 16000;
const LARGEST_FILE = 100e6; // in bytes. A file is decoded whole, in memory.
const PLAYBACK_DELAY = 0.15; // in seconds: the time that the next block has to arrive

/** A file's samples. Unlike playing a buffer of another rate, this filters as it resamples.
 * @param {Blob} file @param {string} name */
export async function decode(file, name) {
  if (file.size > LARGEST_FILE) throw new Error(`${name} is over 100 MB. Choose a shorter file.`);
  let audio;
  try {
    audio = await new OfflineAudioContext(1, 1, RATE).decodeAudioData(await file.arrayBuffer());
  } catch {
    throw new Error(
      `${name} is not audio that this browser can read. Try a WAV, MP3 or FLAC file.`,
    );
  }
  // A file of floats can hold anything. NaN fails this comparison too.
  for (let channel = 0; channel < audio.numberOfChannels; channel++) {
    if (!audio.getChannelData(channel).every((sample) => Math.abs(sample) <= 32)) {
      throw new Error(`${name} is damaged, or far too loud. Export it again at a normal level.`);
    }
  }
  return audio;
}

/** A copy with a steady hiss and rumble, the same every time. @param {AudioBuffer} clean */
export function withNoise(clean) {
  const noisy = new AudioBuffer({ length: clean.length, sampleRate: RATE });
  let [seed, rumble] = [1, 0];
  const samples = clean.getChannelData(0).map((sample) => {
    seed = (seed * 48271) % 2147483647;
    const hiss = seed / 2147483647 - 0.5;
    rumble = 0.9 * rumble + hiss;
    return sample + 0.02 * hiss + 0.02 * rumble;
  });
  noisy.copyToChannel(samples, 0);
  return noisy;
}

export async function openMicrophone() {
  if (!navigator.mediaDevices) {
    throw new Error(
      "Browsers offer the microphone only on https or localhost. Open the page there.",
    );
  }
  // Left on, these change the level and remove the noise before our models hear it.
  const audio = { echoCancellation: false, noiseSuppression: false, autoGainControl: false };
  try {
    return await navigator.mediaDevices.getUserMedia({ audio });
  } catch (error) {
    const isRefused = error instanceof DOMException && error.name === "NotAllowedError";
    const problem = isRefused
      ? "The microphone was refused. Allow it in this site's settings, beside the address"
      : "No microphone could be opened. Plug one in, or close the program that holds it";
    throw new Error(`${problem}, and try again. Or play our recording.`);
  }
}

/** One source, from its start to its end, and the loudspeaker. Make it during a click. */
export class LiveAudio {
  context = new AudioContext({ sampleRate: RATE, latencyHint: "playback" });
  /** @type {MediaStream | null} */
  #microphone = null;
  /** @type {AudioWorkletNode | null} */
  #tap = null;
  #playhead = 0;
  #isStopped = false;

  /**
   * @param {AudioBuffer | MediaStream} source
   * @param {(samples: Float32Array) => void} onBlock
   * @param {() => void} onEnd
   */
  async start(source, onBlock, onEnd) {
    if (source instanceof MediaStream) this.#microphone = source;
    if (!this.#isStopped)
      await this.context.audioWorklet.addModule(new URL("tap.js", import.meta.url));
    if (this.#isStopped) return this.stop();

    // One explicit channel mixes stereo down.
    const tap = new AudioWorkletNode(this.context, "tap", {
      numberOfOutputs: 0,
      channelCount: 1,
      channelCountMode: "explicit",
    });
    let blocksLeft = Infinity;
    tap.port.onmessage = ({ data }) => {
      onBlock(data);
      if (--blocksLeft === 0) onEnd();
    };
    this.#tap = tap;
    const ended = () => (blocksLeft = 2); // the last samples are still in the tap
    if (source instanceof MediaStream) {
      this.context.createMediaStreamSource(source).connect(tap);
      source.getAudioTracks()[0].onended = ended;
    } else {
      const player = new AudioBufferSourceNode(this.context, { buffer: source });
      player.connect(tap);
      player.onended = ended;
      player.start();
    }
    await this.context.resume();
  }

  /** Play these samples straight after the last. @param {Float32Array} samples */
  play(samples) {
    if (this.#isStopped) return;
    const buffer = this.context.createBuffer(1, samples.length, RATE);
    buffer.getChannelData(0).set(samples);
    const player = new AudioBufferSourceNode(this.context, { buffer });
    player.connect(this.context.destination);
    const now = this.context.currentTime;
    // Counted in whole samples, or the joins would click.
    if (this.#playhead < now * RATE) this.#playhead = Math.round((now + PLAYBACK_DELAY) * RATE);
    player.start(this.#playhead / RATE);
    this.#playhead += samples.length;
  }

  stop() {
    for (const track of this.#microphone?.getTracks() ?? []) track.stop();
    if (this.#tap) this.#tap.port.onmessage = null;
    // What has been queued for the loudspeaker gets time to finish.
    if (!this.#isStopped) setTimeout(() => this.context.close(), 400);
    this.#isStopped = true;
  }
}
