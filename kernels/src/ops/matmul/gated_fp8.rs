//! The matmuls on either side of a gated unit, where an FP8 matmul comes next. See Note [Quantizing in the epilogue].

use super::gated::check;
use super::hopper::{Epilogue, Gemm, TILE_ROWS};
use super::{check_product, matmul_glu, matmul_glu_backward};
use crate::ops::Activation;
use crate::ops::check::Check;
use crate::ops::fp8::{FP8_MULTIPLE, FRAGMENT_BYTES, Fragments, Quantized};
use crate::stream::StreamInternals;
use crate::tensor::ViewInternals;
use crate::{Operand, Result, Stream, View, ensure};

/// A gated unit with its matmuls, whose results are wanted only in FP8. They raise the scale as [`fit_scale`] does.
/// A result may take the place of an operand.
///
/// [`fit_scale`]: crate::ops::fit_scale
#[derive(Clone, Copy, Debug)]
pub struct QuantizedGlu<'a> {
    /// The function of the gates.
    pub activation: Activation,
    /// `[rows, 2 × width]`: the forward pass writes it, and the backward pass uses it up.
    pub gate_up: View<'a>,
    /// Room for [`Self::workspace_len`] elements of the same type.
    pub workspace: View<'a>,
}

impl<'a> QuantizedGlu<'a> {
    /// The elements of [`Self::workspace`].
    pub fn workspace_len(rows: usize, width: usize) -> usize {
        let fragments = (rows.next_multiple_of(TILE_ROWS) / 16).saturating_mul(width.div_ceil(16));
        fragments.saturating_mul(FRAGMENT_BYTES / 2)
    }

    /// As [`matmul_glu`].
    pub fn forward(self, stream: &Stream, a: Operand, b: Operand, out: Quantized) -> Result<()> {
        let wide = self.wide()?;
        if let Some(cuda) = stream.cuda()
            && let Some(gemm) =
                Gemm::gated(cuda, Epilogue::Glu(self.activation), [a, b], self.gate_up, wide, Some(out.scale))
        {
            let check = check("matmul_glu", stream, [a, b], self.gate_up, wide)?;
            check_product(&check, stream, a, b, self.gate_up)?;
            self.check(&check, [a, b], out, wide.cols())?;
            gemm.launch(cuda)?;
            drop(check);
            return self.join(stream, out, Fragments::Plain);
        }
        matmul_glu(stream, self.activation, a, b, self.gate_up, wide.fitting(out.scale)?)?;
        out.write(stream, wide)
    }

    /// As [`matmul_glu_backward`], with the gradient of `gate_up` going to `out`.
    pub fn backward(self, stream: &Stream, a: Operand, b: Operand, out: Quantized) -> Result<()> {
        let wide = self.wide()?;
        let epilogue = Epilogue::GluBackward(self.activation);
        if let Some(cuda) = stream.cuda()
            && let Some(gemm) = Gemm::gated(cuda, epilogue, [a, b], self.gate_up, wide, Some(out.scale))
        {
            let check = check("matmul_glu_backward", stream, [a, b], self.gate_up, wide)?;
            check_product(&check, stream, a, b, wide)?;
            self.check(&check, [a, b], out, self.gate_up.cols())?;
            gemm.launch(cuda)?;
            drop(check);
            return self.join(stream, out, Fragments::GatesAndUps);
        }
        matmul_glu_backward(stream, self.activation, a, b, self.gate_up.fitting(out.scale)?, wide)?;
        out.write(stream, self.gate_up)
    }

    /// The start of the workspace, in the shape of the unit's output.
    fn wide(self) -> Result<View<'a>> {
        let rows = self.gate_up.rows();
        let width = self.gate_up.cols() / 2;
        let needed = Self::workspace_len(rows, width);
        ensure!(self.workspace.len() >= needed, "a quantized GLU needs a workspace of {needed} elements");
        self.workspace.slice(0..rows * width)?.reshape(rows, width)
    }

    fn join(self, stream: &Stream, out: Quantized, kind: Fragments) -> Result<()> {
        let _activity = Check::new("quantize", stream);
        stream.cuda().map_or(Ok(()), |cuda| out.join(cuda, self.workspace, kind))
    }

    fn check(self, check: &Check, operands: [Operand; 2], out: Quantized, cols: usize) -> Result<()> {
        let width = self.gate_up.cols() / 2;
        ensure!(
            width.is_multiple_of(FP8_MULTIPLE),
            "in FP8, a GLU's {width} outputs must be a multiple of {FP8_MULTIPLE}"
        );
        out.check_room(check, [self.gate_up.rows(), cols], self.workspace)?;
        check.output("scale", out.scale)?;
        for read in operands.into_iter().flat_map(|operand| [Some(operand.view), operand.scale]).flatten() {
            check.apart(&[
                ("an operand", read),
                ("gate_up", self.gate_up),
                ("workspace", self.workspace),
                ("scale", out.scale),
            ])?;
        }
        Ok(())
    }
}
