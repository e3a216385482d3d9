//! The models as library types. `tests/train` in the workspace's root checks their numbers against PyTorch.

mod backbone;
mod config;
mod dropout;
mod generation;
mod loops;
mod own_loss;
