//! A tensor as a view of a storage in a file, with any strides.

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::dtype::{DType, elements};

/// Of a tensor that is not contiguous, this many elements are gathered at a time.
const GATHER_ELEMENTS: usize = 1 << 18;
/// Elements in one such stretch of the storage are fetched with one read.
const WINDOW_ELEMENTS: u64 = 1 << 14;

#[derive(Clone, Debug)]
pub(crate) struct View {
    pub dtype: DType,
    pub shape: Vec<u64>,
    /// The byte of the file at which its first element lies.
    first_byte: u64,
    /// In elements. `None` if they are those of row-major order.
    strides: Option<Vec<u64>>,
}

impl View {
    /// One whose elements follow each other from `first_byte` on.
    pub fn contiguous(dtype: DType, shape: Vec<u64>, first_byte: u64) -> Self {
        Self { dtype, shape, first_byte, strides: None }
    }

    /// `None` unless all of its elements lie within `storage`.
    pub fn new(storage: Range<u64>, dtype: DType, offset: u64, shape: Vec<u64>, strides: Vec<u64>) -> Option<Self> {
        let size = dtype.size() as u64;
        if strides.len() != shape.len() {
            return None;
        }
        if elements(&shape)? == 0 {
            return Some(Self::contiguous(dtype, shape, storage.start));
        }
        let mut last = offset;
        let mut inner = 1;
        let mut is_contiguous = true;
        for (&side, &stride) in shape.iter().zip(&strides).rev() {
            last = last.checked_add((side - 1).checked_mul(stride)?)?;
            is_contiguous &= side == 1 || stride == inner;
            inner *= side;
        }
        if last >= (storage.end - storage.start) / size {
            return None;
        }
        Some(Self {
            dtype,
            shape,
            first_byte: storage.start + offset * size,
            strides: (!is_contiguous).then_some(strides),
        })
    }

    /// Fills `out` with the bytes of its elements from `start` on, in row-major order. It must have that many.
    pub fn read(&self, file: &File, start: u64, out: &mut [u8]) -> io::Result<()> {
        let size = self.dtype.size();
        let Some(strides) = &self.strides else {
            return file.read_exact_at(out, self.first_byte + start * size as u64);
        };
        for (block, out) in out.chunks_mut(GATHER_ELEMENTS * size).enumerate() {
            self.gather(file, strides, start + (block * GATHER_ELEMENTS) as u64, out)?;
        }
        Ok(())
    }

    /// Reads in the storage's order, so that a transposed matrix does not cost a system call for each element.
    fn gather(&self, file: &File, strides: &[u64], start: u64, out: &mut [u8]) -> io::Result<()> {
        let size = self.dtype.size();
        let place_of = |index: usize| (self.place(strides, start + index as u64), index);
        let mut places: Vec<(u64, usize)> = (0..out.len() / size).map(place_of).collect();
        places.sort_unstable();
        let mut window = Vec::new();
        for near in places.chunk_by(|a, b| a.0 / WINDOW_ELEMENTS == b.0 / WINDOW_ELEMENTS) {
            let first = near[0].0;
            let last = near[near.len() - 1].0;
            window.resize((last - first + 1) as usize * size, 0);
            file.read_exact_at(&mut window, self.first_byte + first * size as u64)?;
            for &(place, index) in near {
                out[index * size..][..size].copy_from_slice(&window[(place - first) as usize * size..][..size]);
            }
        }
        Ok(())
    }

    /// How many elements of the storage lie between the first and this one.
    fn place(&self, strides: &[u64], mut index: u64) -> u64 {
        let mut place = 0;
        for (side, stride) in self.shape.iter().zip(strides).rev() {
            place += index % side * stride;
            index /= side;
        }
        place
    }
}
