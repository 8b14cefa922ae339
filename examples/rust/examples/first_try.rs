//! The program that most people write first. On the stock Silero file, it fails.

use tract_onnx::prelude::*;

fn main() -> TractResult<()> {
    let path = std::env::args().nth(1).unwrap_or("silero_vad.onnx".into());
    let model = tract_onnx::onnx()
        .model_for_path(path)?
        .with_input_fact(0, f32::fact([1, 576]).into())?
        .with_input_fact(1, f32::fact([2, 1, 128]).into())?
        .into_optimized()?
        .into_runnable()?;

    let audio = Tensor::zero::<f32>(&[1, 576])?;
    let state = Tensor::zero::<f32>(&[2, 1, 128])?;
    let outputs = model.run(tvec!(audio.into(), state.into()))?;
    let probability = outputs[0].cast_to_scalar::<f32>()?;
    println!("P(speech) in silence: {probability:.3}");
    Ok(())
}
