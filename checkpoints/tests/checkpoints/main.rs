//! The checkpoint format, through the crate's public interface.

mod weights;
