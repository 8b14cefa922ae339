//! What the programs share: their arguments, their errors, and writing a result.

use std::fs::{self, File};
use std::io::Write;
use std::panic;
use std::path::{Path, PathBuf};
use std::process::ExitCode;

use anyhow::{Context, Result};

/// Calls `program` with the command line's arguments, and prints why if it fails.
pub fn run(program: fn(Vec<PathBuf>) -> Result<()>) -> ExitCode {
    // tract panics on some models and feeds, such as an index that is out of range.
    panic::set_hook(Box::new(|cause| {
        let message = cause.payload_as_str().unwrap_or("no reason was given");
        let place = cause.location().map(|at| format!(" (at {at})"));
        eprintln!("Error: {message}{}", place.unwrap_or_default());
        eprintln!("To find the node, run `audionnx doctor MODEL --runtime tract`.");
    }));
    let arguments = std::env::args_os().skip(1).map(PathBuf::from).collect();
    match panic::catch_unwind(|| program(arguments)) {
        Ok(Ok(())) => return ExitCode::SUCCESS,
        Ok(Err(error)) => {
            eprintln!("Error: {error}");
            for cause in error.chain().skip(1) {
                eprintln!("  because: {cause}");
            }
        }
        Err(_) => {} // the hook has reported it
    }
    ExitCode::FAILURE
}

/// Writes a new file. It never replaces one, and leaves nothing behind if the disk is full.
pub fn write_new(path: &Path, content: &[u8]) -> Result<()> {
    let mut file = File::create_new(path)
        .with_context(|| format!("cannot create {}. Choose another name.", path.display()))?;
    if let Err(error) = file.write_all(content) {
        drop(file);
        fs::remove_file(path)?;
        return Err(error).with_context(|| format!("cannot write {}", path.display()));
    }
    Ok(())
}
