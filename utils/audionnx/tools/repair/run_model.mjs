// Run the model beside this script in onnxruntime-web. It needs nothing from audionnx.
import { existsSync, readFileSync, writeFileSync } from "node:fs";
import { ModelStream } from "./model-stream.js";
import { toNumbers, toTensor } from "./tensors.js";

/** @import { Tensor } from "onnxruntime-web" */
/** @import { Tensors } from "./model-stream.js" */
/** @import { Plain } from "./tensors.js" */
/** @typedef {Record<string, Plain>} Plains */

const USAGE = `node run_model.mjs                          check it against the original's outputs
node run_model.mjs speech.wav results.json  stream a recording through it
node run_model.mjs feeds.json results.json  or a list of calls, written as in inputs.json`;

/** @param {string} reason @returns {never} */
function stop(reason) {
  console.error(reason);
  process.exit(1);
}

const here = (/** @type {string} */ name) => new URL(name, import.meta.url);
// TextDecoder drops the byte order mark that Windows' editors write.
const readJson = (/** @type {string | URL} */ path) =>
  JSON.parse(new TextDecoder().decode(readFileSync(path)));

const ort = await import("onnxruntime-web").catch(() =>
  stop("Run `npm install` in this folder first."),
);
ort.env.wasm.numThreads = 1;
const settings = readJson(here("settings.json"));
const isDecoder = settings.format === "audionnx-repair-decoder";
const stateOutputs = Object.values(settings.state);

/** @param {string} file */
const open = (file) =>
  ort.InferenceSession.create(readFileSync(here(file)), { logSeverityLevel: 3 });

/** Tensors for those of `plains` that a model takes. @param {Plains} plains @param {string[]} inputs */
function feedsFrom(plains, inputs) {
  const taken = Object.entries(plains).filter(([name]) => inputs.includes(name));
  return Object.fromEntries(taken.map(([name, plain]) => [name, toTensor(ort, plain)]));
}

/** The outputs of each call, from the start of a stream. @param {Plains[]} calls */
async function play(calls) {
  if (isDecoder) return decode(calls);
  const stream = new ModelStream(ort, await open("model.onnx"), settings);
  const results = await Promise.all(
    calls.map((call) => stream.step(feedsFrom(call, settings.inputs))),
  );
  await stream.session.release();
  return results;
}

/** For a merged decoder: the prompt, and then each new token. @param {Plains[]} steps */
async function decode(steps) {
  const first = await open(settings.first.file);
  const later =
    settings.later.file === settings.first.file ? first : await open(settings.later.file);
  const caches = feedsFrom(settings.initial, Object.keys(settings.state));
  const results = [];
  for (const [index, step] of steps.entries()) {
    const [session, { inputs }] = index === 0 ? [first, settings.first] : [later, settings.later];
    const flag = settings.initial[settings.flag.input]; // as it is on the first step
    const choice = index === 0 ? flag : { ...flag, data: [!flag.data?.[0]] };
    const feeds = { ...caches, ...feedsFrom({ ...step, [settings.flag.input]: choice }, inputs) };
    const outputs = await session.run(
      Object.fromEntries(inputs.map((/** @type {string} */ name) => [name, feeds[name]])),
    );
    for (const [input, output] of Object.entries(settings.state)) {
      if (index === 0 || !settings.kept.includes(input)) caches[input] = outputs[output];
    }
    results.push(outputs);
  }
  return results;
}

/** In the folder's files, a later call leaves out what is the same as in the first. @param {Plains[]} calls */
const completed = (calls) => calls.map((call) => ({ ...calls[0], ...call }));

/** @param {string} name @param {Tensor} got @param {Plain} wanted @param {number} rtol @param {number} atol */
function compare(name, got, wanted, rtol, atol) {
  if (got.type !== wanted.dtype || String(got.dims) !== String(wanted.shape)) {
    stop(`${name} is ${got.type} [${got.dims}], and should be ${wanted.dtype} [${wanted.shape}].`);
  }
  for (const [index, value] of toNumbers(got).entries()) {
    const right = Number(wanted.data?.[index]);
    const isRounded = wanted.dtype.startsWith("float") && Number.isFinite(right);
    const isClose = isRounded && Math.abs(value - right) <= atol + rtol * Math.abs(right);
    if (!isClose && !Object.is(value, right))
      stop(`${name}[${index}] is ${value}, and should be ${right}.`);
  }
}

async function checkSteps() {
  const results = await play(completed(readJson(here("inputs.json"))));
  /** @type {Plains[]} */
  const expected = readJson(here("expected.json"));
  for (const [index, outputs] of results.entries()) {
    for (const [name, wanted] of Object.entries(expected[index])) {
      const finite = Array.from(wanted.data ?? [], Number).filter(Number.isFinite);
      const peak = finite.reduce((most, value) => Math.max(most, Math.abs(value)), 1e-3);
      compare(name, outputs[name], wanted, 0, settings.tolerance * peak);
    }
  }
  return `gives the original model's outputs, on the ${results.length} steps in inputs.json.`;
}

async function checkVectors() {
  if (!existsSync(here("vectors.json"))) {
    await play(readJson(here("inputs.json")));
    return "runs the model. Its outputs were not compared with anything.";
  }
  /** @type {{rtol: number, cases: {atol: Record<string, number>, chunks: Record<string, Plains>[]}[]}} */
  const { rtol, cases } = readJson(here("vectors.json"));
  for (const { atol, chunks } of cases) {
    const calls = chunks.map((chunk, index) => ({
      ...chunk.inputs,
      ...(index ? {} : chunk.state_before),
    }));
    for (const [index, outputs] of (await play(calls)).entries()) {
      for (const [name, wanted] of Object.entries({
        ...chunks[index].outputs,
        ...chunks[index].state_after,
      })) {
        compare(name, outputs[settings.state[name] ?? name], wanted, rtol, atol[name]);
      }
    }
  }
  return "gives the original model's outputs, on the inputs in vectors.json.";
}

/** Mono samples from a WAV file of integers or float32. @param {string} path @param {number} rate */
function readWav(path, rate) {
  const file = readFileSync(path);
  const advice = `Convert it: ffmpeg -i INPUT -ar ${rate} OUTPUT.wav`;
  /** @type {Record<string, Buffer>} */
  const parts = {};
  for (let at = 12; file.toString("latin1", 8, 12) === "WAVE" && at + 8 <= file.length;) {
    const size = file.readUInt32LE(at + 4);
    parts[file.toString("latin1", at, at + 4)] ??= file.subarray(at + 8, at + 8 + size);
    at += 8 + size + (size % 2);
  }
  const { "fmt ": format, data } = parts;
  if (!format || !data) throw new Error(`It is not a WAV file. ${advice}`);
  const [channels, itsRate, width] = [
    format.readUInt16LE(2),
    format.readUInt32LE(4),
    format.readUInt16LE(14) / 8,
  ];
  const encoding = format.readUInt16LE(format.readUInt16LE(0) === 0xfffe ? 24 : 0);
  const isFloat = encoding === 3 && width === 4;
  if (!isFloat && (encoding !== 1 || width < 2))
    throw new Error(`Its encoding is unusual. ${advice}`);
  if (itsRate !== rate)
    throw new Error(`It is at ${itsRate} Hz, and the model takes ${rate}. ${advice}`);
  const samples = new Float32Array(Math.floor(data.length / width / channels));
  if (!samples.length) throw new Error("It holds no samples.");
  for (let index = 0; index < samples.length * channels; index++) {
    const at = index * width;
    const value = isFloat ? data.readFloatLE(at) : data.readIntLE(at, width) / 2 ** (8 * width - 1);
    samples[Math.floor(index / channels)] += value / channels;
  }
  return samples;
}

/** @param {string} path */
async function playRecording(path) {
  if (!settings.waveform)
    throw new Error("No input takes a recording. Pass a file like inputs.json.");
  const samples = readWav(path, settings.waveform.sample_rate);
  for (const caution of settings.cautions) console.error("Caution:", caution);
  const stream = new ModelStream(ort, await open("model.onnx"), settings);
  return [...(await stream.push(samples)), ...(await stream.finish())];
}

/** It refuses what the model would silently misread. @param {string} path */
function playCalls(path) {
  /** @type {Plains[]} */
  const calls = completed([readJson(path)].flat());
  /** @type {Plains[]} */
  const [example] = readJson(here("inputs.json"));
  const inputs = isDecoder ? [...settings.first.inputs, ...settings.later.inputs] : settings.inputs;
  const needed = Object.keys(example).filter((name) => inputs.includes(name));
  for (const call of calls) {
    const given = Object.keys(call);
    if (needed.some((name) => !given.includes(name)) || given.some((name) => !(name in example))) {
      throw new Error(`It holds ${given.join(", ")}, but the model takes ${needed.join(", ")}.`);
    }
    for (const name of given) {
      if (!call[name].data)
        throw new Error(`${name} needs a dtype, a shape and data, as in inputs.json.`);
      if (!inputs.includes(name) && String(call[name].data) !== String(example[name].data)) {
        throw new Error(`${name} is fixed at ${example[name].data} in this model.`);
      }
    }
  }
  return play(calls);
}

/** One call's outputs, without the state. JSON has no NaN, so that is a word. @param {Tensors} outputs */
function asPlains(outputs) {
  const results = Object.entries(outputs).filter(([name]) => !stateOutputs.includes(name));
  return Object.fromEntries(
    results.map(([name, tensor]) => {
      const data = toNumbers(tensor).map((value) =>
        Number.isFinite(value) ? value : String(value),
      );
      return [name, { dtype: tensor.type, shape: tensor.dims, data }];
    }),
  );
}

const paths = process.argv.slice(2);
for (const doubt of settings.doubts) console.error(doubt);
if (paths.length === 0) {
  console.log(settings.runtime, await (isDecoder ? checkSteps() : checkVectors()));
} else if (paths.length === 2) {
  const [source, target] = paths;
  if (existsSync(target)) stop(`${target} exists. Choose another name.`);
  try {
    const results = await (/\.json$/i.test(source) ? playCalls(source) : playRecording(source));
    writeFileSync(target, JSON.stringify(results.map(asPlains)), { flag: "wx" });
    console.log(`${target}: the outputs of ${results.length} calls`);
  } catch (error) {
    stop(`Cannot run ${source} into ${target}: ${error instanceof Error ? error.message : error}`);
  }
} else {
  stop(USAGE);
}
