//! Matrices in device memory, and windows on them.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use easy_ext::ext;

use crate::memory::Memory;
use crate::{DType, HostView, Result, ensure};

/// Whether an operation replaces its destination or adds to it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Write {
    /// Replace it, without reading it: β = 0.
    Set,
    /// Add to it: β = 1.
    Add,
}

/// The streams that may work on a view. Two would race, unless events order them.
#[derive(Clone, Copy)]
enum StreamAccess {
    /// The one that is first given work on its allocation.
    First,
    Only(u64),
    All,
}

#[derive(Clone, Copy)]
struct Layout {
    /// In bytes, from the start of the allocation.
    offset: usize,
    dtype: DType,
    rows: usize,
    cols: usize,
    stride: usize,
    writable: bool,
    access: StreamAccess,
}

/// A row-major matrix that keeps its device memory alive. Clones share the memory.
///
/// It belongs to the first [`Stream`](crate::Stream) that works on it, and any other refuses it. So no two can race for it.
#[derive(Clone)]
pub struct Tensor {
    memory: Arc<Memory>,
    layout: Layout,
}

impl Tensor {
    pub(crate) fn new(memory: Memory, dtype: DType, rows: usize, cols: usize) -> Self {
        let layout = Layout { offset: 0, dtype, rows, cols, stride: cols, writable: true, access: StreamAccess::First };
        Self { memory: Arc::new(memory), layout }
    }

    /// The whole matrix, as operations take it.
    pub fn view(&self) -> View<'_> {
        View { memory: &self.memory, layout: self.layout, scale: None }
    }
}

/// What the engine needs of a tensor.
#[ext(TensorInternals)]
pub impl Tensor {
    /// A handle on the same memory that every stream of the device accepts.
    ///
    /// # Safety
    /// Events or waits must order every write before or after all other streams' work on the same bytes. Code that
    /// does not know this may get only views that are [lent](crate::internal::ViewLending::lent_to) to one stream.
    unsafe fn for_all_streams(&self) -> Self {
        Self { memory: self.memory.clone(), layout: Layout { access: StreamAccess::All, ..self.layout } }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.view().fmt(f)
    }
}

/// A borrowed window on a matrix: what operations read and write.
///
/// ```
/// # use flatshard_kernels::*;
/// let device = Device::cpu();
/// let x = device.tensor(&[1.0f32, 2.0, 3.0, 4.0], 2, 2)?;
/// let y = device.zeros(DType::F32, 1, 1)?;
/// let column = x.view().slice_cols(1..2)?;
/// ops::matmul(device.stream(), column.t(), column, y.view(), Write::Set)?;
/// assert_eq!(device.stream().read::<f32>(y.view())?, [2.0 * 2.0 + 4.0 * 4.0]);
/// # Ok::<(), Error>(())
/// ```
#[derive(Clone, Copy)]
pub struct View<'a> {
    memory: &'a Arc<Memory>,
    layout: Layout,
    /// The memory, offset and users of the scale of [`Self::fitting`].
    scale: Option<(&'a Arc<Memory>, usize, StreamAccess)>,
}

impl<'a> View<'a> {
    /// The type of the elements.
    pub fn dtype(self) -> DType {
        self.layout.dtype
    }

    /// The number of rows.
    pub fn rows(self) -> usize {
        self.layout.rows
    }

    /// Elements in a row.
    pub fn cols(self) -> usize {
        self.layout.cols
    }

    /// Elements from the start of one row to the next.
    pub fn stride(self) -> usize {
        self.layout.stride
    }

    /// The number of elements.
    pub fn len(self) -> usize {
        self.rows() * self.cols()
    }

    /// Whether it has no elements.
    pub fn is_empty(self) -> bool {
        self.len() == 0
    }

    /// The size of the elements in bytes, without the gaps between rows.
    pub fn bytes(self) -> usize {
        self.len() * self.dtype().size()
    }

    /// Whether the rows follow each other without gaps.
    pub fn is_contiguous(self) -> bool {
        self.rows() <= 1 || self.cols() == 0 || self.stride() == self.cols()
    }

    /// Whether operations may write it. Weights are read-only.
    pub fn is_writable(self) -> bool {
        self.layout.writable
    }

    /// The address of the first element: a `CUdeviceptr` on a GPU, a pointer on a CPU.
    pub fn address(self) -> u64 {
        (self.memory.address + self.layout.offset) as u64
    }

    /// The same window, which operations refuse to write.
    #[must_use]
    pub fn read_only(self) -> Self {
        self.with(Layout { writable: false, ..self.layout })
    }

    /// Some of the rows.
    pub fn slice_rows(self, rows: Range<usize>) -> Result<Self> {
        ensure!(rows.start <= rows.end && rows.end <= self.rows(), "rows {rows:?} lie outside {self:?}");
        Ok(self.with(Layout { rows: rows.len(), ..self.skip(rows.start * self.stride()) }))
    }

    /// Some of the columns.
    pub fn slice_cols(self, cols: Range<usize>) -> Result<Self> {
        ensure!(cols.start <= cols.end && cols.end <= self.cols(), "columns {cols:?} lie outside {self:?}");
        Ok(self.with(Layout { cols: cols.len(), ..self.skip(cols.start) }))
    }

    /// Some elements of a contiguous view, counted row by row, as one row.
    pub fn slice(self, elements: Range<usize>) -> Result<Self> {
        self.reshape(1, self.len())?.slice_cols(elements.clone())?.reshape(1, elements.len())
    }

    /// A contiguous view in another shape of the same size.
    pub fn reshape(self, rows: usize, cols: usize) -> Result<Self> {
        ensure!(self.is_contiguous(), "{self:?} has gaps between its rows, so it cannot be read as flat");
        ensure!(rows.checked_mul(cols) == Some(self.len()), "{self:?} cannot take the shape [{rows}, {cols}]");
        Ok(self.with(Layout { rows, cols, stride: cols, ..self.layout }))
    }

    /// The bytes of a contiguous view as one row of another type.
    pub fn reinterpret(self, dtype: DType) -> Result<Self> {
        ensure!(dtype.is_for_devices(), "a device cannot hold {dtype} elements");
        let flat = self.reshape(1, self.len())?;
        let fits = self.bytes().is_multiple_of(dtype.size()) && self.address().is_multiple_of(dtype.size() as u64);
        ensure!(fits, "{self:?} is not a whole number of aligned {dtype} elements");
        let cols = self.bytes() / dtype.size();
        Ok(self.with(Layout { dtype, cols, stride: cols, ..flat.layout }))
    }

    /// Whether two views can share an element.
    pub fn overlaps(self, other: View<'_>) -> bool {
        let spans_meet = other.address() < self.span().end && self.address() < other.span().end;
        if self.is_empty() || other.is_empty() || !spans_meet {
            return false;
        }
        // Column ranges of one matrix interleave without touching.
        let (low, high) = if self.address() <= other.address() { (self, other) } else { (other, self) };
        if low.dtype() != high.dtype() || low.stride() != high.stride() {
            return true;
        }
        let column = (high.address() - low.address()) as usize / low.dtype().size() % low.stride();
        column < low.cols() || column + high.cols() > low.stride()
    }

    pub(crate) fn take_scale(&mut self) -> Option<Self> {
        let (memory, offset, access) = self.scale.take()?;
        let layout = Layout { offset, dtype: DType::F32, rows: 1, cols: 1, stride: 1, writable: true, access };
        Some(Self { memory, layout, scale: None })
    }

    pub(crate) fn is_fitting(self) -> bool {
        self.scale.is_some()
    }

    pub(crate) fn memory(self) -> &'a Memory {
        self.memory
    }

    /// Whether the stream with this id may work on it. If it belongs to none yet, it now does to that one.
    pub(crate) fn admits(self, stream: u64) -> bool {
        match self.layout.access {
            StreamAccess::First => *self.memory.first_stream.get_or_init(|| stream) == stream,
            StreamAccess::Only(only) => only == stream,
            StreamAccess::All => true,
        }
    }

    pub(crate) fn only_for_stream(self, id: u64) -> Self {
        match self.layout.access {
            StreamAccess::All => self.with(Layout { access: StreamAccess::Only(id), ..self.layout }),
            _ => self,
        }
    }

    pub(crate) fn moved_to_stream(self, id: u64) -> Self {
        self.with(Layout { access: StreamAccess::Only(id), ..self.layout })
    }

    /// The addresses from its first element to the end of its last.
    pub(crate) fn span(self) -> Range<u64> {
        let elements = if self.is_empty() { 0 } else { (self.rows() - 1) * self.stride() + self.cols() };
        self.address()..self.address() + (elements * self.dtype().size()) as u64
    }

    fn skip(self, elements: usize) -> Layout {
        Layout { offset: self.layout.offset + elements * self.dtype().size(), ..self.layout }
    }

    fn with(self, layout: Layout) -> Self {
        Self { layout, ..self }
    }
}

/// What the other crates need of a view.
#[ext(ViewInternals)]
pub impl<'a> View<'a> {
    /// The same window, as an output whose FP8 scale the operation raises to fit what it writes, as `fit_scale` would.
    /// Slices keep the scale. An operation that cannot do so refuses the view.
    fn fitting(self, scale: View<'a>) -> Result<View<'a>> {
        let fits = scale.dtype() == DType::F32 && scale.len() == 1 && scale.is_writable() && !scale.overlaps(self);
        ensure!(fits, "the scale is {scale:?}, but must be one writable fp32 outside its tensor");
        Ok(Self { scale: Some((scale.memory, scale.layout.offset, scale.layout.access)), ..self })
    }

    /// An owning handle on the same elements.
    ///
    /// # Safety
    /// Work on it may be queued only while the view's lender allows that: a weight's bucket is reused after its visit.
    unsafe fn to_tensor(self) -> Tensor {
        Tensor { memory: self.memory.clone(), layout: self.layout }
    }

    /// A handle for work queued on a CPU stream.
    fn host(self) -> HostView {
        let Layout { offset, dtype, rows, cols, stride, .. } = self.layout;
        HostView { memory: self.memory.clone(), offset, dtype, rows, cols, stride }
    }
}

impl fmt::Debug for View<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}[{}, {}]", self.dtype(), self.rows(), self.cols())
    }
}

#[cfg(test)]
mod tests {
    use crate::{DType, Device};

    #[test]
    fn slices_outside_the_matrix_are_refused() {
        let tensor = Device::cpu().zeros(DType::F32, 3, 5).unwrap();
        let view = tensor.view();
        assert!(view.slice_rows(2..4).is_err() && view.slice_cols(0..6).is_err() && view.slice(10..16).is_err());
        assert!(view.slice_cols(0..2).unwrap().reshape(2, 3).is_err());
        assert!(view.reshape(usize::MAX, 2).is_err());
    }

    #[test]
    fn column_ranges_of_one_matrix_overlap_only_where_they_share_columns() {
        let tensor = Device::cpu().zeros(DType::F32, 3, 6).unwrap();
        let cols = |range| tensor.view().slice_cols(range).unwrap();
        assert!(!cols(0..2).overlaps(cols(2..6)));
        assert!(cols(0..3).overlaps(cols(2..6)));
        assert!(cols(4..6).overlaps(cols(3..5).slice_rows(1..3).unwrap()));
        assert!(!cols(4..6).overlaps(cols(0..4).slice_rows(1..3).unwrap()));
    }
}
