//! Streams a WAV file through Silero VAD, and prints probabilities and segments as JSON.

use std::io::{Write, stdout};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, bail};
use rust_port::{cli, segments::find_segments, silero::Vad, wav::Wav};
use serde_json::json;

fn main() -> ExitCode {
    cli::run(detect)
}

fn detect(arguments: Vec<PathBuf>) -> Result<()> {
    let [model, audio] = &arguments[..] else {
        bail!("usage: vad MODEL.onnx AUDIO.wav, where MODEL is Silero after fix_inputs");
    };
    let mut vad = Vad::load(model)?;
    let (chunk, sample_rate) = (vad.chunk, vad.sample_rate);
    let mut wav = Wav::open(audio, sample_rate)?;

    let mut probabilities = Vec::new();
    while let Some(block) = wav.next_block()? {
        probabilities.extend(vad.push(&block)?);
    }
    probabilities.extend(vad.finish()?);
    if wav.is_truncated() {
        let (name, length) = (audio.display(), wav.length);
        eprintln!("Warning: {name} is truncated or unfinished. Read {length} samples.");
    }

    let segments = find_segments(&probabilities, wav.length, chunk, sample_rate);
    let report = json!({"probabilities": probabilities, "segments": segments});
    Ok(writeln!(stdout(), "{report}")?)
}
