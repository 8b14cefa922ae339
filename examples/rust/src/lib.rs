//! Speech models in tract. Each module has one job, and is meant to be copied.

pub mod cli;
pub mod model;
pub mod segments;
pub mod silero;
pub mod tensors;
pub mod vectors;
pub mod wav;
