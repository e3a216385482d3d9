//! Devices, streams, tensors and the math on them, for flatshard.
//!
//! Only what the `flatshard` crate re-exports is stable.

pub mod cuda;
mod device;
mod device_state;
mod event;
mod first_error;
mod flags;
mod host_buffer;
mod host_limits;
mod host_stream;
mod host_tensor;
mod in_flight;
mod memory;
mod operand;
pub mod ops;
mod replay;
mod scalar;
mod sharing;
mod span;
mod stream;
mod tensor;
#[cfg(test)]
mod test_support;
mod threads;
mod timeline;

pub use device::Device;
pub use device_state::MemoryUse;
pub use event::Event;
pub use flags::Flags;
pub use flatshard_base::{DType, Error, ErrorKind, Result, ensure, explain_limit, panic_message, printable};
pub use half::{bf16, f16};
pub use host_buffer::HostBuffer;
pub use host_limits::FreeHostMemory;
pub use host_tensor::HostTensor;
pub use memory::HostView;
pub use operand::Operand;
pub use replay::Replay;
pub use scalar::Scalar;
pub use span::{Activity, Span};
pub use stream::Stream;
pub use tensor::{Tensor, View, Write};
pub use threads::Threads;
pub use timeline::{OpenSpan, Timeline};

/// Methods for flatshard's other crates. They are traits, so that the types which `flatshard` exports come without them.
pub mod internal {
    pub use crate::device::DeviceInternals;
    pub use crate::in_flight::StreamLoans;
    pub use crate::operand::OperandInternals;
    pub use crate::ops::attention::AttentionInternals;
    pub use crate::sharing::DeviceSharing;
    pub use crate::stream::{StreamInternals, ViewLending};
    pub use crate::tensor::{TensorInternals, ViewInternals};
    pub use crate::timeline::StreamSpans;
}
