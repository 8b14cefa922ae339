// A streaming port on onnxruntime-web's WebAssembly build, replaying audionnx reference vectors.
//   node replay.mjs MODEL.onnx VECTORS.json RESULTS.json
// It takes only each chunk's new samples from the vectors. State and context are its own work.
import { createHash } from "node:crypto";
import { readFileSync, writeFileSync } from "node:fs";
import * as ort from "onnxruntime-web";

const [modelPath, vectorsPath, resultsPath] = process.argv.slice(2);
const refuse = (reason) => { console.error(reason); process.exit(2); };
if (!resultsPath) refuse("Usage: node replay.mjs MODEL.onnx VECTORS.json RESULTS.json");

const model = readFileSync(modelPath);
const vectors = JSON.parse(readFileSync(vectorsPath, "utf8"));
const hash = createHash("sha256").update(model).digest("hex");
if (vectors.format !== "audionnx-vectors" || vectors.version !== 1) refuse("Not version-1 vectors.");
if (vectors.model_sha256 !== hash) refuse("These vectors were recorded from another model.");

const mapValues = (object, change) =>
  Object.fromEntries(Object.entries(object).map(([name, value]) => [name, change(value)]));
const decode = ({ dtype, shape, data }) =>
  new ort.Tensor(dtype, data.map(dtype === "int64" ? BigInt : Number), shape);
const plain = (value) => (Number.isFinite(Number(value)) ? Number(value) : String(value));
const encode = ({ type, dims, data }) => ({ dtype: type, shape: dims, data: Array.from(data, plain) });

ort.env.wasm.numThreads = 1;
const options = { executionProviders: ["wasm"], logSeverityLevel: 3 };
const session = await ort.InferenceSession.create(model, options);

const cases = [];
for (const { name, chunks } of vectors.cases) {
  const state = mapValues(chunks[0].state_before, decode);
  const previous = {};
  const results = [];
  for (const chunk of chunks) {
    const feeds = mapValues(chunk.inputs, decode);
    for (const [input, size] of Object.entries(vectors.context)) {
      const { data, dims } = feeds[input];
      const width = dims.at(-1);
      const before = previous[input] ?? new Float32Array(data.length);
      for (let row = 0; row < data.length; row += width) {
        data.set(before.subarray(row + width - size, row + width), row);
      }
      previous[input] = data;
    }
    const outputs = await session.run({ ...feeds, ...state });
    for (const [input, output] of Object.entries(vectors.state)) state[input] = outputs[output];
    results.push({ outputs: mapValues(outputs, encode) });
  }
  cases.push({ name, chunks: results });
}
const report = { format: "audionnx-port-results", version: 1, model_sha256: hash, cases };
writeFileSync(resultsPath, JSON.stringify(report), { flag: "wx" }); // never replaces a file
