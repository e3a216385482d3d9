//! The checkpoint format, through the crate's public interface.

mod crashes;
mod damage;
mod export;
mod folders;
mod fuzz;
mod lines;
mod ranges;
mod support;
mod version_1;
mod weights;
