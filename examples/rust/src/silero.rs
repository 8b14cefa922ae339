//! Silero VAD as a live stream: state, context, and the samples that wait for a full chunk.

use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use tract_onnx::prelude::*;
use tract_onnx::tract_hir::infer::Factoid;

use crate::model::{self, Session};
use crate::tensors::{Tensors, values};

const HOW_TO_FIX: &str = "For Silero 5 or 6 at 16 kHz, prepare the file in Python:
  fixed = ax.fix_inputs(path, {\"input\": [1, 576], \"state\": [2, 1, 128]}, {\"sr\": 16000})
  ax.save_model(fixed, \"silero_fixed.onnx\")";

/// One recording's detector.
pub struct Vad {
    pub sample_rate: u32,
    /// New samples for each probability.
    pub chunk: usize,
    context: usize,
    session: Session,
    audio_input: String,
    probability_output: String,
    /// Each state input, with the output that refills it.
    wiring: Vec<(String, String)>,
    /// What the next call is fed. Between calls, this holds the state.
    feeds: Tensors,
    /// The context, then the start of the next chunk.
    waiting: Vec<f32>,
}

impl Vad {
    /// Loads any Silero release after `fix_inputs`. Inputs are told apart by rank, not position.
    pub fn load(path: &Path) -> Result<Self> {
        let model = model::read(path)?;
        let mut feeds = Tensors::new();
        for (position, name) in model::input_names(&model).into_iter().enumerate() {
            let zeros = zeros_for(&name, model.input_fact(position)?)?;
            feeds.insert(name, zeros.into());
        }
        let (audio, state): (Vec<_>, Vec<_>) = feeds.iter().partition(|(_, t)| t.rank() == 2);
        let ([(audio_input, window)], 1..=2) = (&audio[..], state.len()) else {
            bail!("this is not a Silero VAD, which takes [1, samples] and one or two states");
        };
        let (usual_rate, context, chunk) = match (window.shape(), state.len()) {
            ([1, 576], _) => (16_000, 64, 512),
            ([1, 288], _) => (8000, 32, 256),
            // Releases before 5 have separate h and c, and take no context.
            (&[1, width @ (256 | 768)], 2) => (8000, 0, width),
            (&[1, width @ (1..)], 2) => (16_000, 0, width),
            (shape, _) => bail!(
                "the input {audio_input:?} is {shape:?}, but must be [1, 576] (64 samples of \
                 context, then 512), or [1, 288] at 8 kHz. {HOW_TO_FIX}"
            ),
        };
        let sample_rate = model::stated_rate(path)?.unwrap_or(usual_rate);

        let session = Session::new(model, &feeds)?;
        let mut spare = session.run(&feeds)?; // a trial on zeros shows each output's shape
        let mut wiring = Vec::new();
        for (input, zeros) in state {
            let output = take_refill(&mut spare, input, zeros.shape())?;
            wiring.push((input.clone(), output));
        }
        let (Some((probability_output, _)), true) = (spare.pop_first(), spare.is_empty()) else {
            bail!("this is not a Silero VAD, which gives one output beside its state");
        };
        Ok(Self {
            sample_rate,
            chunk,
            context,
            session,
            audio_input: audio_input.to_string(),
            probability_output,
            wiring,
            feeds,
            waiting: vec![0.0; context],
        })
    }

    /// Takes audio of any length, and returns a probability for each chunk that it completes.
    pub fn push(&mut self, samples: &[f32]) -> Result<Vec<f32>> {
        self.waiting.extend_from_slice(samples);
        let width = self.context + self.chunk;
        let (mut start, mut probabilities) = (0, Vec::new());
        while let Some(window) = self.waiting.get(start..start + width) {
            let window = Tensor::from_shape(&[1, width], window)?;
            probabilities.push(self.step(window)?);
            start += self.chunk;
        }
        self.waiting.drain(..start); // what stays begins with the next chunk's context
        Ok(probabilities)
    }

    /// Ends the recording. A last chunk that is not full is padded with zeros.
    pub fn finish(mut self) -> Result<Vec<f32>> {
        match self.waiting.len() - self.context {
            0 => Ok(Vec::new()),
            started => self.push(&vec![0.0; self.chunk - started]),
        }
    }

    fn step(&mut self, window: Tensor) -> Result<f32> {
        self.feeds.insert(self.audio_input.clone(), window.into());
        let outputs = self.session.run(&self.feeds)?;
        for (input, output) in &self.wiring {
            self.feeds.insert(input.clone(), outputs[output].clone());
        }
        // Release 3 scores two classes, and speech is the second.
        let scores = values::<f32>(&outputs[&self.probability_output])?;
        scores.last().copied().context("the model gave no score")
    }
}

/// Zeros for one input. A batch axis may be symbolic, and becomes 1. No other axis may.
fn zeros_for(name: &str, fact: &InferenceFact) -> Result<Tensor> {
    let sizes = fact.shape.dims().map(|size| size.concretize()?.as_i64());
    let sizes: Vec<Option<i64>> = sizes.collect();
    ensure!(
        fact.datum_type() == Some(DatumType::F32) && matches!(sizes.len(), 2 | 3),
        "the input {name:?} is neither audio nor state. A sample rate must be bound. {HOW_TO_FIX}"
    );
    let mut shape = Vec::new();
    for (axis, size) in sizes.iter().enumerate() {
        shape.push(match size {
            Some(size) => usize::try_from(*size)?,
            None if axis == sizes.len() - 2 => 1,
            None => bail!("the input {name:?} still has a dynamic shape. {HOW_TO_FIX}"),
        });
    }
    Tensor::zero::<f32>(&shape)
}

/// Removes the output that refills a state input from `outputs`, and returns its name.
fn take_refill(outputs: &mut Tensors, input: &str, shape: &[usize]) -> Result<String> {
    // h and c have the same shape, and only their names tell them apart: h0 and hn, c0 and cn.
    let likeness = |name: &&String| {
        let letters = name.chars().zip(input.chars());
        letters.take_while(|(a, b)| a == b).count()
    };
    let fitting = outputs.iter().filter(|(_, value)| value.shape() == shape);
    let mut names: Vec<&String> = fitting.map(|(name, _)| name).collect();
    names.sort_by_key(likeness);
    let name = match &names[..] {
        [] => bail!("this is not a Silero VAD: no output has the shape of {input:?}"),
        [.., second, best] if likeness(second) == likeness(best) => bail!(
            "cannot tell whether {second:?} or {best:?} refills {input:?}. \
             Start each state output's name like its input's."
        ),
        [.., best] => best.to_string(),
    };
    outputs.remove(&name);
    Ok(name)
}
