//! The models as library types. `tests/train` in the workspace's root checks their numbers against PyTorch.

mod config;
mod loops;
mod own_loss;
