//! A candle variable that stands for one of the engine's parameters.

use candle_core::Tensor;
use flatshard_fsdp::ParamId;

pub(super) struct Param {
    pub(super) name: String,
    pub(super) tensor: Tensor,
    pub(super) id: ParamId,
    pub(super) trained: bool,
    pub(super) may_be_unused: bool,
}
