//! The flags about data and about a model's files.

mod data;
mod model;
pub mod values;

pub use self::data::{DataSettings, TokenType};
pub use self::model::{ModelSettings, TokenizerSettings};
