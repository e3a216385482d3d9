//! Each layer against finite differences, and models that are composed of them against plainer ways to the same result.

mod batches;
mod chunks;
mod dropout;
mod experts;
mod gradients;
mod graphs;
mod lora;
mod mistakes;
mod padding;
mod parallel;
mod support;
