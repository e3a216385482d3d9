//! The flags about data and about a model's files.

mod data;
#[cfg(feature = "flags")]
mod model;
#[cfg(feature = "flags")]
pub mod values;

pub use self::data::{DataSettings, SampleOrder, TokenType, encoding};
#[cfg(feature = "flags")]
pub use self::model::{ModelSettings, TokenizerSettings};
pub use crate::formats::fields::column;

pub use encoding_rs::Encoding;

/// The largest count that a setting takes, which keeps products of two from overflowing.
pub const MAX_COUNT: usize = u32::MAX as usize;
