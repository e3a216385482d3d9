//! The arguments that the CPU and the CUDA kernels share.

/// What does not vary between elements, worked out in f64. The same as `AdamW` in kernel.cu.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::NoUninit)]
pub(super) struct AdamW {
    pub(super) grad_scale: f32,
    pub(super) decay: f32,
    pub(super) one_minus_beta1: f32,
    pub(super) beta2: f32,
    pub(super) one_minus_beta2: f32,
    pub(super) inverse_root_correction2: f32,
    pub(super) eps: f32,
    pub(super) step_size: f32,
}

/// The same as `Sgd` in kernel.cu.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::NoUninit)]
pub(super) struct Sgd {
    pub(super) grad_scale: f32,
    pub(super) weight_decay: f32,
    pub(super) momentum: f32,
    pub(super) lr: f32,
}

/// The same as `Momentum` in kernel.cu.
#[repr(C)]
#[derive(Clone, Copy, bytemuck::NoUninit)]
pub(super) struct Momentum {
    pub(super) grad_scale: f32,
    pub(super) one_minus_momentum: f32,
    /// How much of the gradient the direction takes besides the average.
    pub(super) ahead: f32,
}
