//! Burn has no run-time loader: its importer turns an ONNX file into Rust while the crate builds.

fn main() -> std::io::Result<()> {
    println!("cargo::rerun-if-changed=build.rs");
    #[cfg(feature = "burn")]
    import_silero()?;
    Ok(())
}

#[cfg(feature = "burn")]
fn import_silero() -> std::io::Result<()> {
    use std::{env, fs, io::Error, path::Path};

    println!("cargo::rerun-if-env-changed=SILERO_ONNX");
    let Ok(source) = env::var("SILERO_ONNX") else {
        println!("cargo::error=Set SILERO_ONNX to the full path of Silero after fix_inputs.");
        return Ok(());
    };
    println!("cargo::rerun-if-changed={source}");
    // The generated file is named after the model, so give the model a name that we know.
    let model = Path::new(&env::var("OUT_DIR").map_err(Error::other)?).join("silero.onnx");
    match fs::read(&source) {
        Ok(bytes) => fs::write(&model, bytes)?,
        Err(error) => {
            println!("cargo::error=SILERO_ONNX is {source}, which cannot be read: {error}");
            return Ok(());
        }
    }
    burn_onnx::ModelGen::new()
        .input(&model.to_string_lossy())
        .out_dir("model")
        .load_strategy(burn_onnx::LoadStrategy::Embedded)
        .run_from_script();
    Ok(())
}
