//! Reading the files that PyTorch writes, without Python. Nothing in them is ever run.
//!
//! | module | reads |
//! |---|---|
//! | `unpickle`, `pickle` | a pickle, into inert values |
//! | `archive` | the ZIP that `torch.save` writes |
//! | `view` | a tensor's elements in such an archive |
//! | `metadata`, `dcp` | a folder of `torch.distributed.checkpoint`, where each chunk of a tensor is an archive |

mod archive;
mod dcp;
mod metadata;
mod pickle;
mod unpickle;
mod view;

pub(crate) use archive::Archive;
pub(crate) use dcp::Dcp;
pub use dcp::is_torch_folder;
pub(crate) use view::View;

/// The longest name of a tensor or a file. A pickle can repeat a name for two bytes, so copies of it must be small.
const MAX_NAME_BYTES: usize = 1024;
const MAX_AXES: usize = 8;
