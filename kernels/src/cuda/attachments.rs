//! State that a library keeps per context or per stream.

use std::any::Any;
use std::sync::Arc;

use parking_lot::Mutex;

use crate::Result;

/// At most one value of each type.
#[derive(Default)]
pub(super) struct Attachments(Mutex<Vec<Arc<dyn Any + Send + Sync>>>);

impl Attachments {
    pub(super) fn get_or_make<T: Any + Send + Sync>(&self, make: impl FnOnce() -> Result<T>) -> Result<Arc<T>> {
        let mut values = self.0.lock();
        if let Some(found) = values.iter().find_map(|value| value.clone().downcast().ok()) {
            return Ok(found);
        }
        let made = Arc::new(make()?);
        values.push(made.clone());
        Ok(made)
    }
}
