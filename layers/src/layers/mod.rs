//! Each layer's config, and its forward and backward pass.

pub(crate) mod attention;
pub(crate) mod chunked_mlp;
pub(crate) mod custom;
pub(crate) mod dropout;
pub(crate) mod elementwise;
pub(crate) mod embedding;
pub(crate) mod experts;
mod fp8;
pub(crate) mod head;
pub(crate) mod linear;
pub(crate) mod loss;
pub(crate) mod mlp;
pub(crate) mod norm;
pub(crate) mod operation;
mod padding;
pub(crate) mod pooling;
pub(crate) mod residual;
pub(crate) mod rope;
pub(crate) mod sublayer;
mod weight;
