//! A Piper voice in tract: phoneme ids in, a WAV file out.

use std::fs;
use std::io::Cursor;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result, bail, ensure};
use rust_port::cli;
use rust_port::model::{self, Session};
use rust_port::tensors::{Tensors, values};
use serde::Deserialize;
use tract_onnx::prelude::*;

const USAGE: &str = "usage: speak VOICE.onnx VOICE.onnx.json OUT.wav ID...
  VOICE.onnx is a Piper voice after rewrite(voice, \"tract\", feeds)";

/// What we need of the JSON file that comes with every voice.
#[derive(Deserialize)]
struct Config {
    audio: Audio,
    inference: Scales,
    num_symbols: i64,
}

#[derive(Deserialize)]
struct Audio {
    sample_rate: u32,
}

#[derive(Deserialize)]
struct Scales {
    noise_scale: f32,
    length_scale: f32,
    noise_w: f32,
}

fn main() -> ExitCode {
    cli::run(speak)
}

fn speak(arguments: Vec<PathBuf>) -> Result<()> {
    let [voice, config, target, words @ ..] = &arguments[..] else {
        bail!(USAGE);
    };
    let config = read_config(config)
        .with_context(|| format!("{} is not a Piper voice's JSON file", config.display()))?;
    let ids = parse_ids(words, config.num_symbols)?;
    let samples = synthesise(voice, &ids, &config.inference)?;
    cli::write_new(target, &as_wav(&samples, config.audio.sample_rate)?)
}

fn synthesise(voice: &Path, ids: &[i64], scales: &Scales) -> Result<Vec<f32>> {
    let scales = [scales.noise_scale, scales.length_scale, scales.noise_w];
    let feeds = [
        ("input", Tensor::from_shape(&[1, ids.len()], ids)?),
        ("input_lengths", tensor1(&[ids.len() as i64])),
        ("scales", tensor1(&scales)),
        ("sid", tensor1(&[0i64])), // the first speaker, in a voice that has several
    ];
    let feeds = Tensors::from(feeds.map(|(name, tensor)| (name.into(), tensor.into())));
    let outputs = Session::new(model::read(voice)?, &feeds)?.run(&feeds)?;
    let audio = outputs.get("output").context("this is no Piper voice")?;
    Ok(values(audio)?.to_vec())
}

fn read_config(path: &Path) -> Result<Config> {
    let text = fs::read_to_string(path)?;
    let config: Config = serde_json::from_str(text.trim_start_matches('\u{feff}'))?;
    // A wild length becomes a Reshape error, or gigabytes of audio, deep inside the model.
    let length = config.inference.length_scale;
    ensure!(
        length > 0.0 && length <= 100.0,
        "length_scale is {length}, but must be above 0 and at most 100"
    );
    ensure!(config.audio.sample_rate > 0, "sample_rate is 0");
    Ok(config)
}

fn parse_ids(words: &[PathBuf], symbols: i64) -> Result<Vec<i64>> {
    let mut ids = Vec::new();
    for text in words.iter().map(|word| word.to_string_lossy()) {
        for word in text.split([' ', ',']).filter(|word| !word.is_empty()) {
            // tract would panic on an id that is past the end of the voice's table.
            match word.parse() {
                Ok(id) if (0..symbols).contains(&id) => ids.push(id),
                _ => bail!(
                    "{word:?} is not a phoneme id, which is a whole number below {symbols}. \
                     Look each phoneme up in the voice's phoneme_id_map."
                ),
            }
        }
    }
    ensure!(!ids.is_empty(), USAGE);
    Ok(ids)
}

fn as_wav(samples: &[f32], sample_rate: u32) -> Result<Vec<u8>> {
    let format = hound::WavSpec {
        channels: 1,
        sample_rate,
        bits_per_sample: 16,
        sample_format: hound::SampleFormat::Int,
    };
    let mut bytes = Cursor::new(Vec::new());
    let mut writer = hound::WavWriter::new(&mut bytes, format)?;
    for sample in samples {
        ensure!(sample.is_finite(), "the voice made {sample}. Check scales.");
        writer.write_sample((sample * 32768.0).round() as i16)?; // `as` clips at the limits
    }
    writer.finalize()?;
    Ok(bytes.into_inner())
}
