//! A mixture's experts are stacked in memory, as in Transformers 5. Published files have a tensor for each.

use crate::error::Result;

/// What a family's files call the parts of a mixture whose name in memory is `mlp`.
#[derive(Clone, Copy, Debug)]
pub struct ExpertNames {
    /// In place of `mlp`.
    pub module: &'static str,
    /// Of an expert's gate, up and down projections.
    pub projections: [&'static str; 3],
}

/// A tensor of a file that holds a run of a parameter's elements.
#[derive(Clone, Debug, PartialEq)]
pub struct StoredPart {
    /// Its name in the file.
    pub name: String,
    /// Its first element in the parameter.
    pub start: usize,
    /// Its sides, outermost first.
    pub shape: Vec<usize>,
}

impl StoredPart {
    /// The parts of a parameter, in the order of its elements. Without `names`, or outside a mixture, that is itself.
    pub fn all_of(names: Option<ExpertNames>, name: &str, shape: &[usize]) -> Vec<Self> {
        let parts = names.and_then(|names| names.parts(name, shape));
        parts.unwrap_or_else(|| vec![Self { name: name.to_owned(), start: 0, shape: shape.to_vec() }])
    }

    /// Fills `out` with a parameter's elements from `start` on. `read` does so for a tensor of its `parts`, by name.
    pub fn read(
        parts: &[Self],
        start: usize,
        out: &mut [f32],
        mut read: impl FnMut(&str, usize, &mut [f32]) -> Result<()>,
    ) -> Result<()> {
        for part in parts {
            let first = part.start.max(start);
            let end = (part.start + part.elements()).min(start + out.len());
            if first < end {
                read(&part.name, first - part.start, &mut out[first - start..end - start])?;
            }
        }
        Ok(())
    }

    /// How many it has.
    pub fn elements(&self) -> usize {
        self.shape.iter().product()
    }
}

impl ExpertNames {
    /// Those of most families.
    pub const USUAL: Self = Self { module: "mlp", projections: ["gate_proj", "up_proj", "down_proj"] };

    fn parts(self, name: &str, shape: &[usize]) -> Option<Vec<StoredPart>> {
        let Self { module, projections } = self;
        let (block, within) = name.rsplit_once(".mlp.")?;
        let (experts, projections, [rows, cols]) = match (within, shape) {
            ("gate.weight", _) => return Some(StoredPart::all_of(None, &format!("{block}.{module}.{within}"), shape)),
            ("experts.gate_up_proj", &[experts, rows, cols]) if rows.is_multiple_of(2) => {
                (experts, &projections[..2], [rows / 2, cols])
            }
            ("experts.down_proj", &[experts, rows, cols]) => (experts, &projections[2..], [rows, cols]),
            _ => return None,
        };
        let mut parts = Vec::new();
        for expert in 0..experts {
            for projection in projections {
                let name = format!("{block}.{module}.experts.{expert}.{projection}.weight");
                parts.push(StoredPart { name, start: parts.len() * rows * cols, shape: vec![rows, cols] });
            }
        }
        Some(parts)
    }
}
