//! The programs that kernel.cu is compiled into, and where they run.

use std::sync::OnceLock;

use crate::cuda::{CudaStream, Program, nvrtc};
use crate::ops::Activation;
use crate::ops::hopper::{SHARED_BYTES, ptx_type};
use crate::{DType, Write};

const PROGRAM: Program = Program::new(
    "matmul_hopper",
    concat!(
        include_str!("../../common.cuh"),
        include_str!("../../activation/math.cuh"),
        include_str!("../../hopper/common.cuh"),
        include_str!("../../fp8/encode.cuh"),
        include_str!("params.cuh"),
        include_str!("epilogue.cuh"),
        include_str!("gated.cuh"),
        include_str!("exponentials.cuh"),
        include_str!("schedule.cuh"),
        include_str!("kernel.cu"),
    ),
)
.starts_early();

/// The columns of a panel.
pub(super) const PANEL: usize = 64;
/// Enough for 8 owners and the seams between them. Their maps take half the room for a kernel's arguments.
pub(in crate::ops) const MAX_SEGMENTS: usize = 16;

/// Which side of a product is cut into runs: the values of `GROUPED`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Grouped {
    No,
    Rows,
    Sums,
}

/// What becomes of the accumulators: the structs of epilogue.cuh.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(in crate::ops::matmul) enum Epilogue {
    Store16,
    StoreF32(Write),
    /// In fp32, with each run of rows going to a place of its own.
    Segments,
    Glu(Activation),
    GluBackward(Activation),
    /// Of a head's logits, for cross-entropy.
    Exponentials,
}

impl Epilogue {
    /// How many panels its tiles may have.
    pub(super) fn panel_counts(self) -> &'static [usize] {
        if matches!(self, Self::Glu(_)) { &[4] } else { &[4, 3] }
    }
}

/// What a program is compiled for.
#[derive(Clone, Copy, Debug)]
pub(super) struct Variant {
    /// Of the operands, unless they are FP8, and of any 16-bit output.
    pub dtype: DType,
    pub fp8: bool,
    pub transposed: [bool; 2],
    pub epilogue: Epilogue,
    /// 3 or 4, side by side in a tile.
    pub panels: usize,
    pub grouped: Grouped,
    pub extended: bool,
}

impl Variant {
    pub(super) fn program(self) -> Program {
        let epilogue = match self.epilogue {
            Epilogue::Store16 => "Store16",
            Epilogue::StoreF32(Write::Set) => "StoreF32<ToOut<false>>",
            Epilogue::StoreF32(Write::Add) => "StoreF32<ToOut<true>>",
            Epilogue::Segments => "StoreF32<ToSegments>",
            Epilogue::Glu(_) => "Glu",
            Epilogue::GluBackward(_) => "GluBackward",
            Epilogue::Exponentials => "Exponentials",
        };
        let activation = match self.epilogue {
            Epilogue::Glu(kind) | Epilogue::GluBackward(kind) => kind,
            _ => Activation::Silu,
        };
        PROGRAM
            .hopper_only()
            .define_type("T", self.dtype)
            .define("TYPE", ptx_type(self.dtype))
            .define("FP8", u8::from(self.fp8))
            .define("CONSUMERS", 2)
            .define("SHARED_BYTES", SHARED_BYTES)
            .define("PANELS", self.panels)
            .define("SEGMENTS", if self.epilogue == Epilogue::Segments { MAX_SEGMENTS } else { 0 })
            .define("EXPONENTIALS", u8::from(self.epilogue == Epilogue::Exponentials))
            .define("KIND", activation.cuda_name())
            .define("GROUPED", self.grouped as u8)
            .define("EXTENDED", u8::from(self.extended))
            .define("A_MN_MAJOR", u8::from(self.transposed[0]))
            .define("B_MN_MAJOR", u8::from(!self.transposed[1]))
            .define("EPILOGUE", epilogue)
    }

    /// The time of a tile. Three panels cost 5% more than their share, since they use each row of `a` less often.
    pub(super) fn cost(self) -> usize {
        if self.panels == 4 { 400 } else { 315 }
    }

    /// Of a tile of the output.
    pub(super) fn columns(self) -> usize {
        self.panels * PANEL / if matches!(self.epilogue, Epilogue::Glu(_)) { 2 } else { 1 }
    }
}

impl Activation {
    /// Whether an epilogue applies it. The others take too many instructions to hide.
    pub(in crate::ops::matmul) fn hides_in_matmul(self) -> bool {
        matches!(self, Self::Silu | Self::GeluTanh)
    }
}

pub(super) fn runs_on(gpu: &CudaStream) -> bool {
    PROGRAM.hopper_only().runs_on(gpu.context().architecture()) && nvrtc_is_recent()
}

/// NVRTC 12.0 lacks `st.async`, and up to 12.5 it takes minutes over each epilogue.
pub(super) fn nvrtc_is_recent() -> bool {
    static IS_RECENT: OnceLock<bool> = OnceLock::new();
    *IS_RECENT.get_or_init(|| {
        let is_recent = nvrtc::version().is_ok_and(|found| found >= (12, 6));
        if !is_recent {
            tracing::info!(
                "NVRTC before 12.6 leaves all matmuls to cuBLASLt; `pip install -U nvidia-cuda-nvrtc-cu12` is faster"
            );
        }
        is_recent
    })
}
