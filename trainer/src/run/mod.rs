//! A run's identity: which checkpoint a command goes on from, with which settings, and what it saves.
//!
//! | file | job |
//! |---|---|
//! | `flags`, `record` | what a checkpoint says of its run |
//! | `checkpoint`, `folders` | reading that from the folders that a command names |
//! | `first_release`, `imported` | the same of checkpoints that say less |
//! | `command` | how a command differs from a saved run |
//! | `start_point` | where it starts, and where it saves |
//! | `pending`, `checks` | the job and the weights that follow, and what is refused of them |
//! | `setup` | its data and its schedule; `preview` shows them without training |
//! | `changes` | what a resume says that it does differently |
//! | `eval_setup` | the weights and data of `eval` |
//! | `start` | the trainer, with its weights |
//! | `space`, `save_folder` | whether it can save, and taking its folder |
//! | `checkpointer`, `hook` | checkpoints while it trains |

mod changes;
mod checkpoint;
mod checkpointer;
mod checks;
mod command;
mod eval_setup;
mod first_release;
mod flags;
mod folders;
mod hook;
mod imported;
mod pending;
mod preview;
mod record;
mod save_folder;
mod setup;
mod space;
mod start;
mod start_point;

pub(crate) use checkpoint::RunCheckpoint;
pub(crate) use checkpointer::{Checkpointer, SaveKind, SaveStatus};
pub(crate) use eval_setup::EvalSetup;
pub use imported::import;
pub use preview::{Preview, planned_job};
pub(crate) use setup::Setup;
pub(crate) use start::start;
