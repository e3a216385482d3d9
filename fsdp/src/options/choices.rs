//! The options that are one of several named choices.

use std::fmt;
use std::str::FromStr;

use flatshard_kernels::{DType, Error, Result};

/// Declares an enum whose variants have names on a command line.
macro_rules! named {
    ($(#[$meta:meta])* $name:ident { $($(#[$variant_meta:meta])* $variant:ident = $text:literal,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
        #[non_exhaustive]
        pub enum $name {
            $($(#[$variant_meta])* $variant,)+
        }

        impl $name {
            /// Every choice.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// The name that `parse` takes and `Display` prints.
            pub fn name(self) -> &'static str {
                match self {
                    $(Self::$variant => $text,)+
                }
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                let found = Self::ALL.iter().copied().find(|choice| choice.name() == text);
                found.ok_or_else(|| Error::invalid(format_args!("{text:?} is not one of {}", [$($text),+].join(", "))))
            }
        }
    };
}

named! {
    /// What is cut across the ranks of one replica.
    Strategy {
        /// Nothing: plain data parallelism.
        NoShard = "no_shard",
        /// Optimizer state and main weights.
        Optim = "optim",
        /// Those, and `main_grad`.
        OptimGrads = "optim_grads",
        /// Those, and the compute weights.
        #[default]
        OptimGradsParams = "optim_grads_params",
    }
}

named! {
    /// What is cut across replicas.
    OuterStrategy {
        /// Nothing.
        #[default]
        NoShard = "no_shard",
        /// Optimizer state and main weights, which are then cut across all ranks.
        Optim = "optim",
    }
}

named! {
    /// The type of the compute weights and activations. Main weights and `main_grad` are always fp32.
    Precision {
        /// True fp32, never TF32.
        #[default]
        Fp32 = "fp32",
        /// bf16.
        Bf16 = "bf16",
        /// fp16, with dynamic loss scaling.
        Fp16 = "fp16",
        /// bf16, with FP8 for the weights that [allow it](crate::ModelSpec::allow_fp8).
        Fp8 = "fp8",
    }
}

impl Precision {
    /// The type of [`Element::Compute`](crate::Element::Compute).
    pub fn dtype(self) -> DType {
        match self {
            Self::Fp32 => DType::F32,
            Self::Bf16 | Self::Fp8 => DType::BF16,
            Self::Fp16 => DType::F16,
        }
    }
}

named! {
    /// The type in which gradients travel. They are always summed in fp32.
    Wire {
        /// fp32.
        #[default]
        Fp32 = "fp32",
        /// Each micro-batch's gradient is rounded to bf16 once, and sent to the rank that sums it.
        Bf16 = "bf16",
    }
}

named! {
    /// How each micro-batch's weights and gradients get from one rank to another.
    Transport {
        /// All-gathers and reduce-scatters: NCCL's on a GPU.
        #[default]
        Collectives = "collectives",
        /// The ranks that shard a model map each other's memory, so they must be on one node. Each copies the weights
        /// that it needs, and adds its gradients straight into their owners' shards, in no fixed order.
        Peer = "peer",
    }
}

named! {
    /// How long gathered weights stay. Longer takes more memory and fewer gathers.
    Keep {
        /// Until the visit ends, unless the prefetch for the next one would start at once.
        #[default]
        Never = "never",
        /// From a round's first visit of the unit to its last.
        Backward = "backward",
        /// For the whole step.
        Step = "step",
    }
}

named! {
    /// What lives in the host's memory, and passes through the device's ahead of each use. That changes no bit.
    Offload {
        /// Main weights and optimizer state.
        #[default]
        Optimizer = "optimizer",
        /// The compute weights.
        Weights = "weights",
        /// `main_grad`.
        Grads = "grads",
        /// [Saved activations](crate::ModelSpec::saved_activation), between their forward and backward visits.
        Activations = "activations",
    }
}
