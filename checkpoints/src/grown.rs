//! Reads a matrix as if it had more rows, as an embedding has once tokens are added.

/// Elements that are summed at once.
const CHUNK: usize = 1 << 20;

/// A stored matrix, followed by any number of rows that are the mean of its own.
///
/// A new token then starts with about the average logit, so the model's other predictions hardly move. Transformers'
/// `resize_token_embeddings` does the same.
#[derive(Debug)]
pub struct GrownMatrix {
    stored: usize,
    cols: usize,
    /// Worked out when the first new row is read.
    mean: Vec<f32>,
}

impl GrownMatrix {
    /// For a stored matrix of this shape.
    pub fn new(rows: usize, cols: usize) -> Self {
        Self { stored: rows * cols, cols, mean: Vec::new() }
    }

    /// Fills `out` from element `start` on. `read` does the same for the stored elements.
    pub fn read<E>(
        &mut self,
        start: usize,
        out: &mut [f32],
        mut read: impl FnMut(usize, &mut [f32]) -> Result<(), E>,
    ) -> Result<(), E> {
        let (old, new) = out.split_at_mut(self.stored.saturating_sub(start).min(out.len()));
        if !old.is_empty() {
            read(start, old)?;
        }
        if !new.is_empty() && self.mean.is_empty() {
            let mut sums = vec![0.0; self.cols];
            let mut values = Vec::new();
            for first in (0..self.stored).step_by(CHUNK) {
                values.resize(CHUNK.min(self.stored - first), 0.0);
                read(first, &mut values)?;
                for (at, &value) in (first..).zip(&values) {
                    sums[at % self.cols] += f64::from(value);
                }
            }
            let rows = (self.stored / self.cols).max(1) as f64;
            self.mean = sums.into_iter().map(|sum| (sum / rows) as f32).collect();
        }
        for (at, value) in (start + old.len()..).zip(new) {
            *value = self.mean[at % self.cols];
        }
        Ok(())
    }
}
