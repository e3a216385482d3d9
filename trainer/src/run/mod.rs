//! A run's identity: which checkpoint a command goes on from, with which settings, and what it saves.
//!
//! | file | job |
//! |---|---|
//! | `flags`, `record` | what a checkpoint says of its run |
//! | `stored`, `survey` | reading that from the folders that a command names |
//! | `command` | how a command differs from a saved run |
//! | `choice` | where it starts, and where it saves |
//! | `setup` | the job, the data and the course that follow; `preview` shows them without training |
//! | `subject` | the weights and data of `eval` |
//! | `start` | the trainer, with its weights |
//! | `space`, `claim` | whether it can save, and taking its folder |
//! | `saving`, `hook` | checkpoints while it trains |

mod choice;
mod claim;
mod command;
mod first_release;
mod flags;
mod hook;
mod preview;
mod record;
mod saving;
mod setup;
mod space;
mod start;
mod stored;
mod subject;
mod survey;

pub use preview::{Preview, planned_job};
pub(crate) use saving::{Occasion, SaveStatus, Saving};
pub(crate) use setup::Setup;
pub(crate) use start::start;
pub(crate) use stored::Stored;
pub(crate) use subject::{Subject, SubjectWeights};
