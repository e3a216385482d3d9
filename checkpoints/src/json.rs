//! Reading JSON files as people really save them.

use std::borrow::Cow;

/// The text of a file that may have a byte-order mark.
pub(crate) fn text(bytes: &[u8]) -> Cow<'_, str> {
    encoding_rs::UTF_8.decode(bytes).0
}
