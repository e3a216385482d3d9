//! Training, through the trainer's public items.

mod support;
mod training;
