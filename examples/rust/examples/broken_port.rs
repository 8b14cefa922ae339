//! A port of Silero with a choice of two mistakes. Both compile, and clippy accepts both.
//!
//!     broken_port MODEL.onnx VECTORS.json RESULTS.json none|state|context

use std::path::Path;

use anyhow::{Context, Result, bail};
use rust_port::tensors::{Tensors, from_json, values};
use rust_port::vectors::Vectors;
use tract_onnx::prelude::*;

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let [model, vectors, results, mistake] = &arguments[..] else {
        bail!("usage: broken_port MODEL.onnx VECTORS.json RESULTS.json none|state|context");
    };
    let model = tract_onnx::onnx().model_for_path(model)?;
    let model = model.into_optimized()?.into_runnable()?;
    let vectors = Vectors::load(Path::new(vectors))?;

    let mut found = Vec::new();
    for case in &vectors.cases {
        let mut audio = Vec::new();
        for chunk in &case.chunks {
            let inputs = from_json(&chunk.inputs)?;
            let window = values::<f32>(inputs.get("input").context("no audio")?)?;
            audio.extend(window.iter().skip(64)); // only the new samples
        }
        found.push(port(&model, &audio, mistake)?);
    }
    vectors.save_results(Path::new(results), &found, None)
}

fn port(model: &Arc<TypedRunnableModel>, audio: &[f32], mistake: &str) -> Result<Vec<Tensors>> {
    let mut state: TValue = Tensor::zero::<f32>(&[2, 1, 128])?.into();
    let mut context = &[0.0; 64][..];
    let mut results = Vec::new();
    for chunk in audio.chunks_exact(512) {
        let window = Tensor::from_shape(&[1, 576], &[context, chunk].concat())?;
        let outputs = model.run(tvec!(window.into(), state.clone()))?;
        if mistake != "state" {
            state = outputs[1].clone();
        }
        context = match mistake {
            "context" => &chunk[..64], // the wrong end of the chunk
            _ => &chunk[512 - 64..],
        };
        results.push(Tensors::from([("output".into(), outputs[0].clone())]));
    }
    Ok(results)
}
