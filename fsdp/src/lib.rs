//! The sharding engine of flatshard.
//!
//! Three pure functions decide everything: `layout` places parameters in buckets, `plan` places buffers in memory,
//! and `schedule` lists a step's operations. `engine` runs that list.
//!
//! Only what the `flatshard` crate re-exports is stable.

mod boxes;
mod checkpoint;
mod device_mesh;
mod engine;
mod hash;
mod ids;
mod layout;
mod lr_schedule;
mod mesh;
mod optimizer;
mod options;
mod plan;
mod schedule;
mod spec;
#[cfg(any(test, feature = "testing"))]
pub mod testing;
#[cfg(test)]
mod tests;

pub use checkpoint::{Checkpoint, Peers, SaveOptions, SavedCheckpoint, SavedTensor, retention};
pub use device_mesh::{DeviceMesh, MeshAxis};
pub use engine::{
    BackwardUnit, Builder, Fsdp, IdleVisits, MainGrad, MicroBatch, Pending, Perturbation, ProcessGroup, Report, Step,
    StreamedWeight, Unit, adapter_config, lineage,
};
pub use ids::{ActivationId, ParamId, UnitId};
pub use lr_schedule::{LrSchedule, WsdDecay, rate_between_steps, with_fractional_iters};
pub use optimizer::{AdamW, Ema, Matrices, Muon, Needs, Optimizer, Sgd, Shard, StateInit};
pub use options::{Keep, Offload, Options, OuterStrategy, Precision, Strategy, Transport, Wire, chosen_precision};
pub use plan::{MemoryKind, Plan};
pub use schedule::Lane;
pub use spec::{Element, Init, ModelSpec, ParamSpec, Visit};

/// What the stock models generate with. Its methods are in traits, so that the types which `flatshard` exports come without them.
pub mod generation {
    pub use crate::engine::{FsdpGeneration, Gathered, PlanGeneration, SpecGeneration};
    pub use crate::spec::Lifetime;
}
