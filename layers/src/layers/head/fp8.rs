//! The buffers of a head that multiplies in FP8.
//!
//! The engine keeps its weight in the compute precision, since an embedding may share it and evaluation uses it as it is.
//! So each backward visit quantizes a copy.

use flatshard_kernels::ops::{FP8_MULTIPLE, Fp8Operands, Quantized};
use flatshard_kernels::{Result, Stream, View};

use crate::buffer::Buffer;
use crate::builder::{Builder, F32};
use crate::context::Context;
use crate::layers::fp8::{F8, SCALE_LEN};

pub(super) struct Fp8Head {
    weight: Room,
    x: Room,
    dy: Room,
}

/// For a matrix in both layouts.
struct Room {
    scale: Buffer,
    plain: Buffer,
    transposed: Buffer,
}

impl Room {
    fn declare(builder: &mut Builder, name: &str, rows: usize, cols: usize) -> Self {
        let padded_rows = rows.next_multiple_of(FP8_MULTIPLE);
        Self {
            scale: builder.scratch_of(&format!("scale of a head's {name}"), F32, 1, SCALE_LEN),
            plain: builder.scratch_of(&format!("FP8 {name} of a head"), F8, rows, cols),
            transposed: builder.scratch_of(&format!("transposed FP8 {name} of a head"), F8, cols, padded_rows),
        }
    }

    fn bind<'a>(&self, cx: Context<'a>, rows: usize) -> Result<Quantized<'a>> {
        let cols = self.plain.cols;
        Ok(Quantized {
            scale: cx.buffers.matrix(self.scale, 1, 1)?,
            plain: cx.buffers.matrix(self.plain, rows, cols)?,
            transposed: Some(cx.buffers.matrix(self.transposed, cols, rows.next_multiple_of(FP8_MULTIPLE))?),
        })
    }
}

impl Fp8Head {
    pub fn declare(builder: &mut Builder, chunk: usize, hidden: usize, padded_vocab: usize) -> Self {
        Self {
            weight: Room::declare(builder, "weight", padded_vocab, hidden),
            x: Room::declare(builder, "input", chunk, hidden),
            dy: Room::declare(builder, "gradient", chunk, padded_vocab),
        }
    }

    pub fn write_weight(&self, stream: &Stream, cx: Context, weight: View) -> Result<()> {
        Fp8Operands::write_weight(stream, weight, self.weight.bind(cx, self.weight.plain.rows)?)
    }

    /// For a chunk of so many rows.
    pub fn operands<'a>(&self, cx: Context<'a>, rows: usize) -> Result<Fp8Operands<'a>> {
        Ok(Fp8Operands {
            weight: self.weight.bind(cx, self.weight.plain.rows)?,
            x: self.x.bind(cx, rows)?,
            dy: self.dy.bind(cx, rows)?,
        })
    }
}
