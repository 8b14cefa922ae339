//! Plays reference vectors through any model in tract, carrying its own state and context.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Result, bail, ensure};
use rust_port::model::{self, Session};
use rust_port::{cli, vectors::Vectors};
use sha2::{Digest, Sha256};

const USAGE: &str = "usage: replay MODEL.onnx VECTORS.json RESULTS.json [--rewritten]
  --rewritten: MODEL was made from the recorded model, as by fix_inputs or rewrite";

fn main() -> ExitCode {
    cli::run(replay)
}

fn replay(mut arguments: Vec<PathBuf>) -> Result<()> {
    let flag = Path::new("--rewritten");
    let is_rewritten = arguments.iter().any(|argument| argument == flag);
    arguments.retain(|argument| argument != flag);
    let [model_path, vectors_path, results_path] = &arguments[..] else {
        bail!(USAGE);
    };
    let model = model::read(model_path)?;
    let vectors = Vectors::load(vectors_path)?;
    let hash = vectors.model_sha256.as_deref().filter(|_| !is_rewritten);
    if let Some(hash) = hash {
        ensure!(
            hash == sha256(model_path)?,
            "the vectors were recorded from another model (SHA-256 {hash}). Use that file, or \
             add --rewritten if this one was made from it."
        );
    }

    let inputs = model::input_names(&model);
    let mut last: Option<Session> = None;
    let results = vectors.replay(|feeds| {
        // A rewrite may have bound an input. Otherwise its recorded value would be ignored.
        if !is_rewritten && let Some(name) = feeds.keys().find(|name| !inputs.contains(name)) {
            bail!("the vectors feed {name:?}, which tract does not see as an input of this model");
        }
        // Optimise again when a shape changes, as with a growing cache or a shorter last chunk.
        let session = match last.take() {
            Some(session) if session.accepts(feeds) => session,
            _ => Session::new(model.clone(), feeds)?,
        };
        last.insert(session).run(feeds)
    })?;
    vectors.save_results(results_path, &results, hash)
}

fn sha256(path: &Path) -> Result<String> {
    let digest = Sha256::digest(fs::read(path)?);
    Ok(digest.iter().map(|byte| format!("{byte:02x}")).collect())
}
