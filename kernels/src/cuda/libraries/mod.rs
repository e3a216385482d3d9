//! Finding and loading CUDA's libraries, all of one major version.

mod find;
mod library;
mod loaded;
mod search;
#[cfg(test)]
mod tests;
mod version;

pub use find::load;
pub use library::Library;
pub use loaded::Loaded;
pub(super) use loaded::load_driver;
pub use version::version;
