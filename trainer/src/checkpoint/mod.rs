//! Where a run starts, and when it saves and stops.

mod record;
mod saving;
mod signals;
mod start;

use record::Record;
pub(crate) use record::model_files;
pub(crate) use saving::Saving;
pub(crate) use start::start;
