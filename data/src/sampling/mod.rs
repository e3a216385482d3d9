//! Which samples a run takes, and in which order.
//!
//! | job | files |
//! |---|---|
//! | count a source's data in units that no setting moves | `source`, `part`, `ranges` |
//! | know what is held out and what is done | `position`, `split`, `resume`, `first_release` |
//! | cut the rest into samples, and order them | `config`, `epoch`, `order`, `dataset` |
//! | or do both as Megatron does | `megatron` |

pub(crate) mod config;
pub(crate) mod dataset;
pub(crate) mod epoch;
pub(crate) mod first_release;
pub(crate) mod megatron;
pub(crate) mod order;
pub(crate) mod part;
pub(crate) mod position;
pub(crate) mod ranges;
pub(crate) mod resume;
pub(crate) mod source;
pub(crate) mod split;
