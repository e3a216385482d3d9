//! The settings of sampling, which a checkpoint saves.

use serde::{Deserialize, Serialize};

/// The settings that decide which samples there are, and their order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct SamplingConfig {
    pub seq_length: usize,
    /// Whether chats and completions may be longer than that.
    #[serde(default)]
    pub keeps_whole: bool,
    pub pack: bool,
    /// The seed, unless samples keep their order.
    pub shuffle: Option<u64>,
}

impl SamplingConfig {
    /// The places after which a chat or completion is cut.
    pub(crate) fn chat_limit(self) -> u64 {
        if self.keeps_whole { u64::MAX } else { self.seq_length as u64 }
    }
}
