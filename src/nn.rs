//! Layers, and models that are composed of them, with no backward pass to write. The stock models use the same.
//!
//! Add layers to a [`Graph`], build the engine from the spec that it fills, and join the two in a [`Model`].
//! A layer's config is named after its method: [`Graph::linear`] takes a [`LinearConfig`]. `docs/layers.md` is the guide.
//!
//! ```
//! use flatshard::nn::{Activation, Batch, Graph, MlpConfig, Model, ModelOptions, Shape};
//! use flatshard::{AdamW, Device, Fsdp, ModelSpec, World};
//!
//! let mut spec = ModelSpec::new();
//! let mut graph = Graph::new(&mut spec, &ModelOptions::new(4, 1));
//! graph.unit("mlp");
//! let points = graph.input("points", Shape::samples(2));
//! let logits = graph.mlp(points, &MlpConfig::new("mlp", 2, 16, Activation::Gelu).init_std(0.5));
//! let loss = graph.cross_entropy(logits);
//! let blueprint = graph.finish()?;
//!
//! let mut fsdp = Fsdp::builder(spec).optimizer(AdamW::new(0.05)).build(&World::alone(), &Device::cpu())?;
//! let model = Model::new(blueprint, &fsdp)?;
//! let xor = Batch::new(4, 1).input(points, &[0., 0., 0., 1., 1., 0., 1., 1.]).labels(loss, &[0, 1, 1, 0]);
//! for _ in 0..50 {
//!     let mut step = fsdp.step(1)?;
//!     model.train(&mut step.micro_batch()?, &xor)?;
//!     step.finish(4)?;
//! }
//! assert!(model.losses(loss)?.iter().all(|&loss| loss < 0.01));
//! # Ok::<(), flatshard::Error>(())
//! ```

pub use flatshard_layers::{
    Activation, Adapter, AttentionConfig, Batch, Blueprint, Buffer, Context, EmbeddingConfig, ExpertsConfig, Gradients,
    Graph, Ids, Layer, LayerBuilder, LinearConfig, LmHeadConfig, Logits, Lora, Loss, MlpConfig, Model, ModelOptions,
    NormConfig, NormKind, Pooling, RopeConfig, RopeScaling, RoutingReport, Rows, Shape, Value,
};
