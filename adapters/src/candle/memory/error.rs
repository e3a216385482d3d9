//! candle's errors as the engine's.

use flatshard_kernels::Error;

/// How candle's errors spell the type of a vacant variable's storage.
pub(super) const VACANT: &str = "F6E3M2";

/// candle's error as the engine's, with the likely cause if it is about a vacant variable.
pub(in crate::candle) fn explain(error: candle_core::Error) -> Error {
    let message = error.to_string();
    if !message.contains(VACANT) && !message.contains("dummy type") {
        return Error::caller(message);
    }
    let remedy = "use it only inside `forward` of a unit whose prefixes choose it";
    Error::caller(format_args!("a parameter was used while it is not gathered: {remedy} (candle says: {message})"))
}
