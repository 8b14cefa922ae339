//! Runs a model with and without `into_optimized`, and prints what happened as JSON.
//!
//!     optimize_or_not MODEL.onnx 1,576 2,1,128

use std::time::Instant;

use anyhow::{Context, Result};
use serde_json::{Value, json};
use tract_onnx::prelude::*;

const CALLS: usize = 50;

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let path = arguments.next().context("give a model, then its shapes")?;
    let mut model = tract_onnx::onnx().model_for_path(path)?;
    let mut calls = vec![TVec::new(); CALLS];
    for (position, sizes) in arguments.enumerate() {
        let shape: Vec<usize> = sizes.split(',').map(str::parse).collect::<Result<_, _>>()?;
        model.set_input_fact(position, f32::fact(&shape).into())?;
        for (index, feeds) in calls.iter_mut().enumerate() {
            let level = tensor0(index as f32 / CALLS as f32);
            feeds.push(level.broadcast_scalar_to_shape(&shape)?.into_tvalue());
        }
    }
    for feeds in calls.iter_mut().filter(|f| f.len() < model.inputs.len()) {
        feeds.push(tensor0(16_000i64).into()); // the stock Silero file also takes a rate
    }

    let optimized = model.clone().into_optimized();
    let optimized = optimized.and_then(|model| model.into_runnable());
    let as_loaded = model.into_runnable();
    let report = json!({
        "with": outcome(optimized, |plan, index| plan.run(calls[index].clone())),
        "without": outcome(as_loaded, |plan, index| plan.run(calls[index].clone())),
    });
    println!("{report}");
    Ok(())
}

/// Where it failed and why, or the time of the quickest call.
fn outcome<Plan>(plan: Result<Plan>, run: impl Fn(&Plan, usize) -> Result<TVec<TValue>>) -> Value {
    let failure = |place: &str, error: TractError| json!({"outcome": format!("fails {place}"), "error": format!("{error:#}")});
    let plan = match plan {
        Ok(plan) => plan,
        Err(error) => return failure("at start-up", error),
    };
    let mut quickest = f64::INFINITY;
    for index in 0..CALLS {
        let start = Instant::now();
        if let Err(error) = run(&plan, index) {
            return failure(&format!("on call {}", index + 1), error);
        }
        quickest = quickest.min(start.elapsed().as_secs_f64());
    }
    json!({"outcome": "runs", "microseconds": quickest * 1e6})
}
