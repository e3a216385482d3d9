//! The failure that ends a device's work.

use std::sync::OnceLock;

use crate::{Error, Result};

/// Sticky, as CUDA's errors are: once it is set, every wait on the device returns it.
#[derive(Default)]
pub(crate) struct FirstError(OnceLock<Error>);

impl FirstError {
    pub(crate) fn fail(&self, error: Error) {
        // Only the first cause is kept: later ones are its echoes.
        let _ = self.0.set(error);
    }

    pub(crate) fn check(&self) -> Result<()> {
        self.0.get().map_or(Ok(()), |error| Err(error.clone()))
    }
}
