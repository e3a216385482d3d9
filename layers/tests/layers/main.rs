//! Each layer's backward pass against finite differences of its forward pass, on both devices.

mod attention;
mod block;
mod embedding;
mod head;
mod linear;
mod mlp;
mod norm;
mod support;
