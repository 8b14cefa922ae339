// Runs one model at a time in onnxruntime-web for web.py, which describes the messages.
//   node web_host.mjs A_FILE_BESIDE_NODE_MODULES PARENT_PID
import { readSync, writeSync } from "node:fs";
import { createRequire } from "node:module";
import { Worker } from "node:worker_threads";

/** @import { InferenceSession, Tensor } from "onnxruntime-web" */
/** @typedef {[name: string, dtype: string, shape: readonly number[], bytes: number]} Listed */

const [besidePackages, parent] = process.argv.slice(2);
/** @type {typeof import("onnxruntime-web")} */
const ort = createRequire(besidePackages)("onnxruntime-web");
ort.env.wasm.numThreads = 1;
console.log = console.error; // standard output is for replies

// A model that never ends blocks this thread, so another one notices that Python has gone.
const watchdog = `setInterval(() => {
  try { process.kill(${Number(parent)}, 0); } catch { process.kill(process.pid, "SIGKILL"); }
}, 1000);`;
new Worker(watchdog, { eval: true, stdout: true, stderr: true }).unref();

/** @type {Record<string, new (buffer: ArrayBuffer) => unknown>} */
const ARRAYS = {
  bool: Uint8Array,
  float16: Uint16Array,
  float32: Float32Array,
  float64: Float64Array,
  int8: Int8Array,
  int16: Int16Array,
  int32: Int32Array,
  int64: BigInt64Array,
  uint8: Uint8Array,
  uint16: Uint16Array,
  uint32: Uint32Array,
  uint64: BigUint64Array,
};

/** @param {number} size */
function read(size) {
  const bytes = new Uint8Array(size);
  for (let done = 0; done < size;) {
    const count = readSync(0, bytes, done, size - done, null);
    if (count === 0) process.exit(0);
    done += count;
  }
  return bytes.buffer;
}

/** @param {ArrayBufferView} view */
function write(view) {
  const bytes = new Uint8Array(view.buffer, view.byteOffset, view.byteLength);
  for (let done = 0; done < bytes.length;) done += writeSync(1, bytes, done);
}

/** @param {object} reply @param {Record<string, Tensor>} tensors */
function send(reply, tensors = {}) {
  const views = Object.entries(tensors).map(([name, { type, dims, data }]) => {
    if (Array.isArray(data) || !(type in ARRAYS)) {
      throw new Error(`'${name}' is of type ${type}, and only plain numbers come back from Node.`);
    }
    return { data, listed: [name, type, dims, data.byteLength] };
  });
  const json = Buffer.from(JSON.stringify({ ...reply, arrays: views.map((view) => view.listed) }));
  write(Uint32Array.of(json.length));
  write(json);
  for (const { data } of views) write(data);
}

/** @type {InferenceSession | undefined} */
let session;

/** @param {{open?: object, arrays: Listed[]}} request @param {ArrayBuffer[]} buffers */
async function answer({ open, arrays }, buffers) {
  if (open) {
    await session?.release();
    session = undefined;
    session = await ort.InferenceSession.create(buffers[0], { logSeverityLevel: 4, ...open });
    return send({ version: ort.env.versions.web });
  }
  if (!session) throw new Error("No model is open.");
  const feeds = arrays.map(([name, dtype, shape], index) => {
    const data = new ARRAYS[dtype](buffers[index]);
    return [name, new ort.Tensor(/** @type {any} */ (dtype), /** @type {any} */ (data), shape)];
  });
  return send({}, await session.run(Object.fromEntries(feeds), { logSeverityLevel: 4 }));
}

for (;;) {
  const [size] = new Uint32Array(read(4));
  /** @type {{open?: object, arrays: Listed[]}} */
  const request = JSON.parse(Buffer.from(read(size)).toString());
  const buffers = request.arrays.map((listed) => read(listed[3]));
  try {
    await answer(request, buffers);
  } catch (error) {
    // After a trap, or an exception that C++ did not catch, the module's memory cannot be trusted.
    const fatal = !(error instanceof Error) || error instanceof WebAssembly.RuntimeError;
    send({ error: error instanceof Error ? error.message : `It aborted with ${error}.`, fatal });
  }
}
