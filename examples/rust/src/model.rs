//! tract takes and returns tensors by position. This lets the rest of the crate go by name.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use tract_onnx::prelude::*;

use crate::tensors::Tensors;

const ADVICE: &str = "Prepare it with audionnx's fix_inputs or rewrite, \
    or ask `audionnx doctor MODEL --runtime tract` why.";

/// Parses an ONNX file. Nothing is checked yet: that happens in `into_optimized`.
pub fn read(path: &Path) -> Result<InferenceModel> {
    ensure!(path.is_file(), "there is no model at {}", path.display());
    tract_onnx::onnx()
        .with_ignore_value_info(true) // recorded shapes go stale when an input's shape changes
        .model_for_path(path)
        .with_context(|| format!("tract cannot read {} as an ONNX model", path.display()))
}

/// The sample rate in a file's metadata, which `fix_inputs` writes when it binds one.
pub fn stated_rate(path: &Path) -> Result<Option<u32>> {
    let metadata = tract_onnx::onnx()
        .proto_model_for_path(path)?
        .metadata_props;
    let entry = metadata.iter().find(|entry| entry.key == "sample_rate");
    Ok(entry.and_then(|entry| entry.value.parse().ok()))
}

/// The names of a model's inputs, in the order in which `run` wants them.
pub fn input_names(model: &InferenceModel) -> Vec<String> {
    let name = |input: &OutletId| model.node(input.node).name.clone();
    model.inputs.iter().map(name).collect()
}

/// The names of a model's outputs. Ask before optimising: they are labels, not node names.
pub fn output_names(model: &InferenceModel) -> Result<Vec<String>> {
    let name = |output: &OutletId| model.outlet_label(*output).map(String::from);
    let names: Option<_> = model.outputs.iter().map(name).collect();
    names.context("an output of the model has no name")
}

/// A model that is optimised for one set of input shapes.
pub struct Session {
    plan: Arc<TypedRunnableModel>,
    inputs: Vec<String>,
    outputs: Vec<String>,
    shapes: Vec<Vec<usize>>,
}

impl Session {
    /// Takes each input's fact from an example of what it will be fed.
    pub fn new(mut model: InferenceModel, examples: &Tensors) -> Result<Self> {
        let (inputs, outputs) = (input_names(&model), output_names(&model)?);
        let mut shapes = Vec::new();
        for (position, name) in inputs.iter().enumerate() {
            let example = examples.get(name);
            let example = example.with_context(|| format!("nothing feeds the input {name:?}"))?;
            let fact = InferenceFact::dt_shape(example.datum_type(), example.shape());
            model.set_input_fact(position, fact)?;
            shapes.push(example.shape().to_vec());
        }
        let model = model.into_optimized();
        let model = model.with_context(|| format!("tract cannot optimise this model. {ADVICE}"))?;
        Ok(Self {
            plan: model.into_runnable()?,
            inputs,
            outputs,
            shapes,
        })
    }

    /// Whether these feeds have the shapes that the model was optimised for.
    pub fn accepts(&self, feeds: &Tensors) -> bool {
        let mut expected = self.inputs.iter().zip(&self.shapes);
        expected.all(|(name, shape)| feeds.get(name).is_some_and(|feed| feed.shape() == shape))
    }

    /// Runs the model once, and returns every output.
    pub fn run(&self, feeds: &Tensors) -> Result<Tensors> {
        ensure!(self.accepts(feeds), "the feeds have changed their shapes");
        let in_order = self.inputs.iter().map(|name| feeds[name].clone());
        let results = self.plan.run(in_order.collect());
        let results = results.with_context(|| format!("tract cannot run this model. {ADVICE}"))?;
        Ok(self.outputs.iter().cloned().zip(results).collect())
    }
}
