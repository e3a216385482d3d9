//! Code in the documentation that must run, and misuse that must not compile.

#[doc = include_str!("../README.md")]
struct Readme;

#[doc = include_str!("../docs/embedding.md")]
struct Embedding;

#[doc = include_str!("../docs/experts.md")]
struct Experts;

#[doc = include_str!("../docs/generating.md")]
struct Generating;

#[doc = include_str!("../docs/layers.md")]
struct Layers;

#[doc = include_str!("../docs/lora.md")]
struct Lora;

#[doc = include_str!("../docs/objectives.md")]
struct Objectives;

#[doc = include_str!("../docs/parallelism.md")]
struct Parallelism;

#[doc = include_str!("../docs/peer.md")]
struct Peer;

#[cfg(feature = "data")]
#[doc = include_str!("../docs/library-parts.md")]
struct LibraryParts;

/// The proper use, so that the others can fail only for their own reason.
///
/// ```
/// # use flatshard::*;
/// fn visit(pass: &mut MicroBatch, id: UnitId, w: ParamId, x: View) -> Result<()> {
///     let mut kept = None;
///     pass.forward(id, |unit| Ok(kept = Some(unit.weight(w)?.rows())))?;
///     pass.backward(id, |unit| unit.main_grad(w)?.accumulate_matmul(x, x))
/// }
/// ```
///
/// A weight cannot be kept past its unit.
///
/// ```compile_fail,E0521
/// # use flatshard::*;
/// fn visit(pass: &mut MicroBatch, id: UnitId, w: ParamId, x: View) -> Result<()> {
///     let mut kept = None;
///     pass.forward(id, |unit| Ok(kept = Some(unit.weight(w)?)))?;
///     pass.backward(id, |unit| unit.main_grad(w)?.accumulate_matmul(x, x))
/// }
/// ```
///
/// Nor can a gradient.
///
/// ```compile_fail,E0521
/// # use flatshard::*;
/// fn visit(pass: &mut MicroBatch, id: UnitId, w: ParamId, x: View) -> Result<()> {
///     let mut kept = None;
///     pass.backward(id, |unit| Ok(kept = Some(unit.main_grad(w)?)))?;
///     pass.backward(id, |unit| unit.main_grad(w)?.accumulate_matmul(x, x))
/// }
/// ```
///
/// A forward pass cannot write `main_grad`.
///
/// ```compile_fail,E0599
/// # use flatshard::*;
/// fn visit(pass: &mut MicroBatch, id: UnitId, w: ParamId, x: View) -> Result<()> {
///     let mut kept = None;
///     pass.forward(id, |unit| Ok(kept = Some(unit.weight(w)?.rows())))?;
///     pass.forward(id, |unit| unit.main_grad(w)?.accumulate_matmul(x, x))
/// }
/// ```
///
/// An engine cannot be saved in the middle of a step.
///
/// ```compile_fail,E0499
/// # use flatshard::*;
/// fn save(fsdp: &mut Fsdp) -> Result<Report> {
///     let step = fsdp.step(0)?;
///     fsdp.save("run", &())?;
///     step.finish(0)
/// }
/// ```
struct Misuse;
