//! Fully sharded data-parallel training, on CUDA GPUs and CPUs.
//!
//! Parameters, gradients and optimizer state live in flat buckets that are cut across ranks. All-gathers and
//! reduce-scatters overlap with compute, and the weight-gradient matmul accumulates in fp32: straight into `main_grad`
//! where a rank holds the whole gradient, and otherwise into the bucket that is reduce-scattered. With
//! [`Transport::Peer`] it adds straight into the shards of the node's other ranks.
//!
//! # A training loop
//!
//! Describe the model's shapes in a [`ModelSpec`], build an [`Fsdp`] on every rank of a [`World`], and walk each
//! micro-batch through the units. A unit's weights exist only inside its visit.
//!
//! ```
//! use flatshard::{Device, Element, Fsdp, Init, ModelSpec, Sgd, World, Write, ops};
//!
//! // Two ranks as threads. `World::from_env` joins the processes of any launcher instead.
//! let losses = World::run_threads(2, |world| {
//!     let device = Device::cpu();
//!     let mut spec = ModelSpec::new();
//!     let layer = spec.unit("layer");
//!     let weight = spec.param(layer, "layer.weight", [2, 2], Init::normal(0.1));
//!     let logits = spec.activation("logits", Element::Compute, 1, 2);
//!     let mut fsdp = Fsdp::builder(spec).optimizer(Sgd::new(1.0)).build(world, &device)?;
//!
//!     // Each rank has one sample of its own.
//!     let x = device.tensor(&[[1.0f32, 0.0], [0.0, 1.0]][world.rank()], 1, 2)?;
//!     let target = device.tensor(&[world.rank() as u32], 1, 1)?;
//!     let logits = fsdp.activation(logits)?;
//!     let loss = device.tensor(&[0.0f32], 1, 1)?;
//!     let mut mean = 0.0;
//!     for _ in 0..30 {
//!         let mut step = fsdp.step(1)?;
//!         let mut pass = step.micro_batch()?;
//!         pass.forward(layer, |unit| {
//!             ops::matmul(unit.stream(), x.view(), unit.weight(weight)?.t(), logits.view(), Write::Set)
//!         })?;
//!         // This turns the logits into their gradient.
//!         ops::cross_entropy(pass.stream(), logits.view(), target.view(), None, loss.view(), Some(pass.loss_scale()))?;
//!         pass.add_loss(loss.view())?;
//!         pass.backward(layer, |unit| unit.main_grad(weight)?.accumulate_matmul(logits.view(), x.view()))?;
//!         mean = step.finish(1)?.loss();
//!     }
//!     Ok(mean)
//! });
//! assert!(losses[0].clone()? < 0.05 && losses[0] == losses[1]);
//! # Ok::<(), flatshard::Error>(())
//! ```
//!
//! # Where to look
//!
//! | to | see |
//! |---|---|
//! | build a model from layers, with no backward pass to write | [`nn`] |
//! | choose a strategy, precision or determinism | [`Options`] |
//! | cut matrices or sequences across ranks | [`DeviceMesh`], [`ModelSpec::split`], [`ProcessGroup`] |
//! | train in FP8 | [`ModelSpec::allow_fp8`], [`Unit::weight_scale`], [`View::scaled`], [`ops::quantize`] |
//! | know the memory before the job starts | [`Plan`] |
//! | tie weights, freeze, declare experts or parameter groups | [`ModelSpec`] |
//! | run one's own kernels, or add gradients from elsewhere | [`MainGrad`], [`View::address`], [`Device::from_cuda_stream`] |
//! | train adapters on a frozen model | [`nn::Lora`], [`nn::Adapter`] |
//! | keep state in the host's memory | [`Offload`] |
//! | choose or write an optimizer | [`AdamW`], [`Muon`], [`Optimizer`] |
//! | read, set or stream out weights | [`Fsdp::read_param`], [`Fsdp::load_weights`], [`Fsdp::stream_weights`] |
//! | save and resume | [`Fsdp::save`], [`Fsdp::load`] |
//! | read a checkpoint with no engine | [`Checkpoint::params`] |
//! | write a Hugging Face folder | [`Export`] |
//! | warm up and decay the rate | [`LrSchedule`] |
//! | start ranks, and reduce a metric | [`World`], [`Launch`], [`World::sum`] |
//!
//! # Features
//!
//! | feature | adds |
//! |---|---|
//! | `cli` (default) | the `flatshard` command; a program that embeds the engine turns it off |
//! | `models` | `flatshard::models`: the stock language models, whole or under heads of one's own |
//! | `tokenizer` | `flatshard::pretrained`: a model folder's config, tokenizer and chat template |
//! | `hub` | the same, and models by their names on the Hugging Face hub |
//! | `data` | `flatshard::data`: the command's data loader; it turns on `tokenizer` and `models` |
//! | `testing` | `flatshard::testing`: stress tests for one's own model |
//! | `candle` | `flatshard::candle`: models written in candle, with its autograd |
//! | `candle-cuda` | the same on GPUs; building it needs nvcc |
//!
//! A program that follows a release's manual keeps working in later ones, or `CHANGELOG.md` gives its upgrade step.
//! That promise leaves out the `flatshard-*` crates behind this one, and the wording of errors and of
//! `Debug` output. The only other crates in its signatures are half 2, serde 1, proptest 1 in `testing`, and
//! candle 0.11 in `candle`.

#![forbid(unsafe_code)]

#[cfg(feature = "candle")]
#[doc(inline)]
pub use flatshard_adapters::candle;
pub use flatshard_collectives::{Busy, Launch, World};
#[cfg(feature = "testing")]
pub use flatshard_fsdp::testing;
pub use flatshard_fsdp::{
    ActivationId, AdamW, BackwardUnit, Builder, Checkpoint, DeviceMesh, Element, Ema, Fsdp, IdleVisits, Init, Keep,
    Lane, LrSchedule, MainGrad, Matrices, MemoryKind, MeshAxis, MicroBatch, ModelSpec, Muon, Needs, Offload, Optimizer,
    Options, OuterStrategy, ParamId, ParamSpec, Pending, Perturbation, Plan, Precision, ProcessGroup, Report,
    SaveOptions, SavedCheckpoint, SavedTensor, Sgd, Shard, StateInit, Step, Strategy, StreamedWeight, Transport, Unit,
    UnitId, Visit, Wire, WsdDecay,
};
pub use flatshard_kernels::{
    DType, Device, Error, ErrorKind, MemoryUse, Operand, Result, Scalar, Stream, Tensor, View, Write, bf16, f16,
};

#[cfg(feature = "data")]
pub mod data;
mod export;
#[cfg(feature = "models")]
pub mod models;
pub mod nn;
pub mod ops;
#[cfg(feature = "tokenizer")]
pub mod pretrained;

pub use export::Export;

#[cfg(doctest)]
mod doctests;
