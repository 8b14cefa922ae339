//! Plays reference vectors through Silero in Burn. build.rs imports the file in `SILERO_ONNX`.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use burn::tensor::{Device, Tensor, TensorData};
use rust_port::tensors::{Tensors, values};
use rust_port::{cli, vectors::Vectors};
use tract_onnx::prelude::{TValue, Tensor as PlainTensor};

#[allow(warnings, clippy::all)] // generated code
mod silero {
    include!(concat!(env!("OUT_DIR"), "/model/silero.rs"));
}

fn main() -> ExitCode {
    cli::run(replay)
}

fn replay(arguments: Vec<PathBuf>) -> Result<()> {
    let [vectors_path, results_path] = &arguments[..] else {
        bail!("usage: replay_burn VECTORS.json RESULTS.json");
    };
    let vectors = Vectors::load(vectors_path)?;
    let device = Device::default();
    let model = silero::Model::from_embedded(&device);
    let results = vectors.replay(|feeds| {
        let audio = to_burn::<2>(feeds, "input", &device)?;
        let state = to_burn::<3>(feeds, "state", &device)?;
        let (probability, next_state) = model.forward(audio, state);
        Ok(Tensors::from([
            ("output".into(), from_burn(probability)?),
            ("stateN".into(), from_burn(next_state)?),
        ]))
    })?;
    vectors.save_results(results_path, &results, None)
}

fn to_burn<const RANK: usize>(feeds: &Tensors, name: &str, on: &Device) -> Result<Tensor<RANK>> {
    let feed = feeds.get(name);
    let feed = feed.with_context(|| format!("these are not Silero's vectors: no {name:?}"))?;
    ensure!(feed.rank() == RANK, "{name:?} must have {RANK} axes");
    let data = TensorData::new(values::<f32>(feed)?.to_vec(), feed.shape().to_vec());
    Ok(Tensor::from_data(data, on))
}

fn from_burn<const RANK: usize>(tensor: Tensor<RANK>) -> Result<TValue> {
    let shape = tensor.dims();
    let numbers: Vec<f32> = tensor.into_data().iter().collect();
    Ok(PlainTensor::from_shape(&shape, &numbers)?.into())
}
