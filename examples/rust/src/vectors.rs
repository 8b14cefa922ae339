//! Plays an `audionnx-vectors` file through a port, and writes what `check_port` reads.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use tract_onnx::prelude::*;

use crate::cli::write_new;
use crate::tensors::{JsonTensors, Tensors, from_json, to_json};

const NEWEST_VERSION: u32 = 1;

/// Only what a port may see. The expected outputs, like any unknown key, are skipped.
#[derive(Deserialize)]
pub struct Vectors {
    pub model_sha256: Option<String>,
    /// Each state input, with the output that refills it.
    state: BTreeMap<String, String>,
    /// How many samples at the start of an input repeat the end of the chunk before.
    #[serde(default)]
    context: BTreeMap<String, usize>,
    pub cases: Vec<Case>,
}

#[derive(Deserialize)]
pub struct Case {
    pub name: String,
    pub chunks: Vec<Chunk>,
}

#[derive(Deserialize)]
pub struct Chunk {
    pub inputs: JsonTensors,
    #[serde(default)]
    state_before: JsonTensors,
}

#[derive(Deserialize)]
struct Header {
    format: String,
    version: u32,
}

impl Vectors {
    pub fn load(path: &Path) -> Result<Self> {
        let name = path.display();
        let bytes = fs::read(path).with_context(|| format!("cannot read {name}"))?;
        let text = bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&bytes); // from Notepad
        let damaged = || format!("{name} is damaged, or is not an audionnx-vectors file");
        let Header { format, version } = serde_json::from_slice(text).with_context(damaged)?;
        ensure!(
            format == "audionnx-vectors",
            "{name} holds {format:?}, not \"audionnx-vectors\". Check the path."
        );
        ensure!(
            (1..=NEWEST_VERSION).contains(&version),
            "{name} has format version {version}, and this program reads up to {NEWEST_VERSION}"
        );
        serde_json::from_slice(text).with_context(damaged)
    }

    /// Calls `run` for every chunk, and returns the outputs of each case's chunks.
    ///
    /// Only a case's first state and each chunk's new samples come from the file.
    pub fn replay(
        &self,
        mut run: impl FnMut(&Tensors) -> Result<Tensors>,
    ) -> Result<Vec<Vec<Tensors>>> {
        let mut results = Vec::new();
        for case in &self.cases {
            let (mut fed, mut made) = (Tensors::new(), Vec::new());
            for (index, chunk) in case.chunks.iter().enumerate() {
                let place = || format!("case {:?}, chunk {index} failed", case.name);
                fed = self.feeds(chunk, &fed, made.last()).with_context(place)?;
                made.push(run(&fed).with_context(place)?);
            }
            results.push(made);
        }
        Ok(results)
    }

    /// Writes an `audionnx-port-results` file. `model_sha256` says which file was run, if known.
    pub fn save_results(
        &self,
        path: &Path,
        results: &[Vec<Tensors>],
        model_sha256: Option<&str>,
    ) -> Result<()> {
        let mut cases = Vec::new();
        for (case, made) in self.cases.iter().zip(results) {
            let entry = |outputs| Ok(json!({"outputs": to_json(outputs)?}));
            let chunks: Vec<Value> = made.iter().map(entry).collect::<Result<_>>()?;
            cases.push(json!({"name": case.name, "chunks": chunks}));
        }
        let mut report = json!({"format": "audionnx-port-results", "version": 1, "cases": cases});
        if let Some(hash) = model_sha256 {
            report["model_sha256"] = hash.into();
        }
        write_new(path, &serde_json::to_vec(&report)?)
    }

    /// One chunk's feeds, given what the call before was `fed` and what it `made`.
    fn feeds(&self, chunk: &Chunk, fed: &Tensors, made: Option<&Tensors>) -> Result<Tensors> {
        let mut feeds = from_json(&chunk.inputs)?;
        for (name, &size) in &self.context {
            let window = feeds.get_mut(name);
            let window = window.with_context(|| format!("the input {name:?} is missing"))?;
            *window = with_context_samples(window, fed.get(name), size)?.into();
        }
        let Some(made) = made else {
            feeds.extend(from_json(&chunk.state_before)?);
            return Ok(feeds);
        };
        for (input, output) in &self.state {
            let value = made.get(output);
            let value = value.with_context(|| format!("the model has no output {output:?}"))?;
            let dtype = fed.get(input).unwrap_or(value).datum_type(); // a TDim goes back as int64
            feeds.insert(input.clone(), value.cast_to_dt(dtype)?.into_owned().into());
        }
        Ok(feeds)
    }
}

/// `window`, but starting with the last `size` samples of `previous`, or with zeros.
fn with_context_samples(window: &Tensor, previous: Option<&TValue>, size: usize) -> Result<Tensor> {
    let width = window.shape().last().copied().unwrap_or(0);
    ensure!(size < width, "a context of {size} fills the whole input");
    let axis = window.rank() - 1;
    let zeros = Tensor::zero_dt(window.datum_type(), window.shape())?;
    let previous: &Tensor = previous.map_or(&zeros, |tensor| tensor);
    ensure!(previous.rank() == window.rank(), "an input changed rank");
    let end = previous.shape()[axis];
    let mut rebuilt = window.clone();
    rebuilt.assign_slice(0..size, previous, end - size..end, axis)?;
    Ok(rebuilt)
}
