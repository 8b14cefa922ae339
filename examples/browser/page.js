// Joins the controls, the audio, the worker and the plot.
import { decode, LiveAudio, openMicrophone, RATE, withNoise } from "./audio.js";
import { draw, SECONDS_SHOWN } from "./plot.js";
import { findSegments, Run } from "./run.js";

/** @import { Message, Result } from "./worker.js" */

const DOWNLOAD_BYTES = 18.7e6; // roughly. A server that compresses does not say how much is coming.
const BLOCK = 2048; // as in tap.js
const MOST_BLOCKS_WAITING = 80; // ten seconds

/** @template {HTMLElement} T @param {string} id @param {new () => T} type */
function element(id, type) {
  const found = document.getElementById(id);
  if (!(found instanceof type)) throw new Error(`The page has no #${id}.`);
  return found;
}

const button = (/** @type {string} */ id) => element(id, HTMLButtonElement);
const text = (/** @type {string} */ id) => element(id, HTMLElement);
const [file, noise] = [element("file", HTMLInputElement), element("noise", HTMLInputElement)];
const [plot, progress] = [
  element("plot", HTMLCanvasElement),
  element("progress", HTMLProgressElement),
];

/** The values of the inputs that are on. @param {string} id */
function chosen(id) {
  return [...text(id).querySelectorAll("input")]
    .filter((input) => input.checked)
    .map((input) => input.value);
}

const worker = new Worker(new URL("worker.js", import.meta.url), { type: "module" });
let run = new Run();
/** @type {LiveAudio | null} */
let live = null;
let isOurRecording = true;
/** @type {Promise<AudioBuffer> | undefined} */
let recording;

// Text goes in by textContent alone, because a file's name may hold anything.
const say = (/** @type {string} */ words) => (text("status").textContent = words);

/** @param {unknown} problem */
function fail(problem) {
  stop();
  say("");
  progress.hidden = true;
  text("problem").textContent = problem instanceof Error ? problem.message : String(problem);
  text("problem").hidden = false;
}

function stop() {
  live?.stop();
  live = null;
  button("stop").disabled = true;
  say("Stopped. Flip a switch to see the same audio with that mistake.");
  show();
}

/** @param {Float32Array} samples */
function send(samples) {
  const mistakes = chosen("mistakes");
  run.hasMistakes ||= mistakes.length > 0;
  run.waiting++;
  worker.postMessage({ run: run.id, samples, mistakes });
  if (live && run.waiting > MOST_BLOCKS_WAITING) {
    fail("This device cannot keep up with the audio. Close other tabs, and try again.");
  }
}

/** @param {Result} result */
function receive(result) {
  if (result.run !== run.id) return;
  run.add(result);
  const [listen] = chosen("listen");
  if (listen === "samples" || listen === "cleaned") live?.play(result[listen]);
  sendNext();
  if (live || !run.waiting) show();
}

/** A replay goes one block at a time, so that a newer run never queues behind it. */
function sendNext() {
  const samples = run.unsent.shift();
  if (samples) send(samples);
}

function show() {
  button("save").disabled = !run.length || live !== null || run.waiting > 0;
  draw(plot, run);
  if (!run.length) return;
  const segments = findSegments(run.probabilities);
  const times = segments
    .slice(-5)
    .map((ends) => ends.map((end) => (end / RATE).toFixed(1)).join(" to "));
  plot.setAttribute("aria-label", `The latest speech, in seconds: ${times.join(", ") || "none"}.`);
  text("segments").textContent = String(segments.length);
  text("changed").textContent = `${(100 * run.changed).toFixed(run.changed ? 1 : 0)}%`;
  text("changed").classList.toggle("wrong", run.changed > 0);
  text("cost").textContent = `${Math.round((run.milliseconds * RATE) / run.length)} ms`;
}

/** @param {string} status @param {() => Promise<AudioBuffer | MediaStream>} open */
async function start(status, open) {
  stop();
  text("problem").hidden = true;
  say("Starting…");
  let audio = live;
  try {
    live = audio = new LiveAudio();
    button("stop").disabled = false;
    button("save").disabled = true;
    const source = await open();
    if (live === audio) run = new Run(); // else it was stopped while the browser asked for permission
    await audio.start(source, (samples) => send(run.keep(samples)), stop);
    if (live === audio) say(status);
  } catch (error) {
    if (live === audio) fail(error);
  }
}

/** Run these blocks as fast as the models can, with no sound. @param {Float32Array[]} blocks */
function replay(blocks) {
  run = new Run(blocks);
  button("save").disabled = true;
  sendNext();
}

async function ourRecording() {
  recording ??= fetch("speech.flac").then(async (response) =>
    decode(await response.blob(), "speech.flac"),
  );
  try {
    return noise.checked ? withNoise(await recording) : await recording;
  } catch {
    recording = undefined;
    throw new Error("Our recording, speech.flac, did not arrive. Try again, or open a file.");
  }
}

/** The start of our recording, so that there is something to see before anything is played. */
async function preview() {
  const samples = (await ourRecording()).getChannelData(0);
  if (live) return;
  const count = Math.floor((SECONDS_SHOWN * RATE) / BLOCK);
  replay(
    Array.from({ length: count }, (_, index) => samples.slice(index * BLOCK, (index + 1) * BLOCK)),
  );
  say("This is the start of our recording. Play it to listen, or flip a switch.");
}

/** @type {HTMLInputElement | null} What was listened to before the microphone turned it off. */
let muted = null;

/** A loudspeaker beside the microphone would howl. */
function mute() {
  muted ??= text("listen").querySelector("input:checked");
  /** @type {HTMLInputElement} */ (text("listen").querySelector("[value=nothing]")).checked = true;
}

function unmute() {
  if (muted) muted.checked = true;
  muted = null;
}

text("listen").onchange = () => (muted = null); // the visitor's own choice stands

function playRecording() {
  isOurRecording = true;
  unmute();
  start("Playing our recording. Flip the switches while it plays.", ourRecording);
}

button("recording").onclick = playRecording;
button("stop").onclick = () => {
  stop();
  button("recording").focus(); // a button that is disabled would lose the keyboard's place
};
button("choose").onclick = () => file.click();

button("microphone").onclick = () => {
  isOurRecording = false;
  mute();
  start(
    "Listening to the microphone. Put on headphones before you turn the sound on.",
    openMicrophone,
  );
};

file.onchange = () => {
  const [picked] = file.files ?? [];
  if (!picked) return;
  isOurRecording = false;
  unmute();
  start(`Playing ${picked.name}`, () => decode(picked, picked.name));
  file.value = ""; // so that the same file can be chosen again
};

noise.onchange = () => {
  if (!live) preview().catch(fail);
  else if (isOurRecording) playRecording();
};

text("mistakes").onchange = () => {
  if (!live) replay(run.blocks); // live, the next block takes the switches with it
};

button("save").onclick = () => {
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([JSON.stringify(run)], { type: "application/json" }));
  link.download = "run.json";
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
};

worker.onerror = () => fail("worker.js could not start. Reload the page, or try a newer browser.");
worker.onmessage = (/** @type {MessageEvent<Message>} */ { data }) => {
  if (data.result) receive(data.result);
  if (data.problem) fail(data.problem);
  if (data.loaded && !progress.hidden) progress.value = data.loaded / DOWNLOAD_BYTES;
  if (data.ready) {
    progress.hidden = true;
    element("sources", HTMLFieldSetElement).disabled = noise.disabled = false;
    preview().catch(fail);
  }
};

say(`Loading the models and their runtime: ${Math.round(DOWNLOAD_BYTES / 1e6)} MB, once.`);
new ResizeObserver(show).observe(plot);
matchMedia("(prefers-color-scheme: dark)").onchange = show;
