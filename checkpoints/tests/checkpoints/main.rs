//! The checkpoint format, through the crate's public interface.

mod average;
mod crashes;
mod damage;
mod export;
mod folders;
mod fuzz;
mod import;
mod import_fuzz;
mod import_layouts;
mod lines;
mod ranges;
mod support;
mod torch_files;
mod version_1;
mod weights;
