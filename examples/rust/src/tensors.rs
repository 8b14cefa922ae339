//! Tensors by name, and their JSON form: `{"dtype": "float32", "shape": [1, 2], "data": [...]}`.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tract_onnx::prelude::*;

/// Cloning a `TValue` copies a pointer, not the numbers.
pub type Tensors = BTreeMap<String, TValue>;
pub type JsonTensors = BTreeMap<String, JsonTensor>;

/// NumPy's name for each type.
const DTYPES: [(&str, DatumType); 12] = [
    ("bool", DatumType::Bool),
    ("float16", DatumType::F16),
    ("float32", DatumType::F32),
    ("float64", DatumType::F64),
    ("int8", DatumType::I8),
    ("int16", DatumType::I16),
    ("int32", DatumType::I32),
    ("int64", DatumType::I64),
    ("uint8", DatumType::U8),
    ("uint16", DatumType::U16),
    ("uint32", DatumType::U32),
    ("uint64", DatumType::U64),
];

#[derive(Serialize, Deserialize)]
pub struct JsonTensor {
    dtype: String,
    shape: Vec<usize>,
    data: Vec<Value>,
}

pub fn from_json(tensors: &JsonTensors) -> Result<Tensors> {
    let mut decoded = Tensors::new();
    for (name, json) in tensors {
        let tensor = decode(json).with_context(|| format!("the tensor {name:?} is damaged"))?;
        decoded.insert(name.clone(), tensor.into());
    }
    Ok(decoded)
}

pub fn to_json(tensors: &Tensors) -> Result<JsonTensors> {
    let mut encoded = JsonTensors::new();
    for (name, tensor) in tensors {
        let json = encode(tensor).with_context(|| format!("cannot write the tensor {name:?}"))?;
        encoded.insert(name.clone(), json);
    }
    Ok(encoded)
}

fn decode(json: &JsonTensor) -> Result<Tensor> {
    let Some(&(_, dtype)) = DTYPES.iter().find(|(name, _)| *name == json.dtype) else {
        bail!("{:?} is not a known dtype", json.dtype);
    };
    // Read the widest type of each kind. An int64 would lose digits on its way through a float.
    let widest = match dtype {
        DatumType::Bool => parse(json, Value::as_bool)?,
        _ if dtype.is_float() => parse(json, float_from_json)?,
        _ if dtype.is_unsigned() => parse(json, Value::as_u64)?,
        _ => parse(json, Value::as_i64)?,
    };
    Ok(widest.cast_to_dt(dtype)?.into_owned())
}

fn parse<T: Datum + Copy>(json: &JsonTensor, read: fn(&Value) -> Option<T>) -> Result<Tensor> {
    let JsonTensor { dtype, shape, data } = json;
    let size = shape.iter().try_fold(1usize, |n, &k| n.checked_mul(k));
    let count = data.len();
    ensure!(size == Some(count), "{count} values cannot fill {shape:?}");
    let read = |value| read(value).with_context(|| format!("{value} is not a {dtype}"));
    Tensor::from_shape(shape, &data.iter().map(read).collect::<Result<Vec<T>>>()?)
}

fn encode(tensor: &Tensor) -> Result<JsonTensor> {
    let dtype = match tensor.datum_type() {
        DatumType::TDim => DatumType::I64, // tract's own type for whatever came from a Shape node
        other => other.unquantized(),
    };
    let Some((name, _)) = DTYPES.iter().find(|(_, known)| *known == dtype) else {
        bail!("only numbers and booleans have a JSON form, not {dtype:?}");
    };
    let tensor = &*tensor.cast_to_dt(dtype)?;
    let data = match dtype {
        DatumType::Bool => list::<bool>(tensor, Value::from)?,
        _ if dtype.is_float() => list(tensor, float_to_json)?,
        _ if dtype.is_unsigned() => list::<u64>(tensor, Value::from)?,
        _ => list::<i64>(tensor, Value::from)?,
    };
    Ok(JsonTensor {
        dtype: name.to_string(),
        shape: tensor.shape().to_vec(),
        data,
    })
}

fn list<T: Datum + Copy>(tensor: &Tensor, write: fn(T) -> Value) -> Result<Vec<Value>> {
    let widest = tensor.cast_to::<T>()?;
    Ok(values(&widest)?.iter().copied().map(write).collect())
}

/// A tensor's values, flat and in row-major order.
pub fn values<T: Datum>(tensor: &Tensor) -> Result<&[T]> {
    tensor.try_as_plain_ram()?.as_slice()
}

/// JSON has no NaN or infinity, and serde_json would write `null` for all three.
fn float_to_json(number: f64) -> Value {
    match number {
        f64::INFINITY => "Infinity".into(),
        f64::NEG_INFINITY => "-Infinity".into(),
        _ if number.is_nan() => "NaN".into(),
        _ => number.into(),
    }
}

fn float_from_json(value: &Value) -> Option<f64> {
    match value.as_str() {
        Some("Infinity") => Some(f64::INFINITY),
        Some("-Infinity") => Some(f64::NEG_INFINITY),
        Some("NaN") => Some(f64::NAN),
        _ => value.as_f64(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Tensor> {
        decode(&serde_json::from_str(text)?)
    }

    #[test]
    fn every_value_comes_back_exactly() -> Result<()> {
        for text in [
            r#"{"dtype":"float32","shape":[2,2],"data":[0.25,"NaN","Infinity","-Infinity"]}"#,
            r#"{"dtype":"float64","shape":[1],"data":[0.30000000000000004]}"#,
            r#"{"dtype":"int64","shape":[],"data":[-9007199254740993]}"#,
            r#"{"dtype":"uint64","shape":[1],"data":[18446744073709551615]}"#,
            r#"{"dtype":"bool","shape":[2],"data":[true,false]}"#,
            r#"{"dtype":"float16","shape":[3,0],"data":[]}"#,
        ] {
            assert_eq!(serde_json::to_string(&encode(&read(text)?)?)?, text);
        }
        Ok(())
    }

    #[test]
    fn damage_is_an_error() {
        for text in [
            r#"{"dtype":"float32","shape":[2],"data":[1.0]}"#,
            r#"{"dtype":"float32","shape":[1],"data":[null]}"#,
            r#"{"dtype":"int64","shape":[1],"data":[0.5]}"#,
            r#"{"dtype":"complex64","shape":[0],"data":[]}"#,
        ] {
            assert!(read(text).is_err(), "{text}");
        }
    }
}
