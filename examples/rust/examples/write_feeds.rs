//! Saves what a program fed its model, for `audionnx doctor --inputs`. It needs only serde_json.

use serde_json::{Value, json};

fn floats(shape: &[usize], data: &[f32]) -> Value {
    // JSON has no NaN or infinity. serde_json would write null, and hide the likeliest fault.
    let exact = |&number: &f32| match number {
        f32::INFINITY => json!("Infinity"),
        f32::NEG_INFINITY => json!("-Infinity"),
        _ if number.is_nan() => json!("NaN"),
        _ => json!(number),
    };
    json!({"dtype": "float32", "shape": shape, "data": Value::from_iter(data.iter().map(exact))})
}

fn main() {
    let (ids, scales) = ([1, 20, 0, 59, 0, 2], [0.667, f32::NAN, 0.8]);
    let feeds = json!({
        "input": {"dtype": "int64", "shape": [1, ids.len()], "data": ids},
        "input_lengths": {"dtype": "int64", "shape": [1], "data": [ids.len()]},
        "scales": floats(&[3], &scales),
    });
    println!("{feeds}"); // for a stream, print a list of these, one for each chunk
}
