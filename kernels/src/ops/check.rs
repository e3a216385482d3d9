//! The checks of an operation's arguments, on which its raw memory accesses rely.

use crate::stream::StreamInternals;
use crate::timeline::StreamSpans;
use crate::{Activity, DType, OpenSpan, Result, Stream, View, ensure};

/// Checks views for one operation, and names it in errors. Every check of a type also checks the view's device.
/// The operation is one span of the device's timeline, until this is dropped.
pub(super) struct Check<'s> {
    operation: &'static str,
    stream: &'s Stream,
    _span: OpenSpan<'s>,
}

impl<'s> Check<'s> {
    pub(super) fn new(operation: &'static str, stream: &'s Stream) -> Self {
        Self::with_sizes(operation, stream, &[])
    }

    /// The timeline shows the sizes behind the name.
    pub(super) fn with_sizes(operation: &'static str, stream: &'s Stream, sizes: &[usize]) -> Self {
        let name = || match sizes {
            [] => operation.to_owned(),
            _ => {
                let sizes: Vec<_> = sizes.iter().map(usize::to_string).collect();
                format!("{operation} [{}]", sizes.join(", "))
            }
        };
        Self { operation, stream, _span: stream.span(Activity::Kernel, name) }
    }

    pub(super) fn output(&self, name: &str, view: View) -> Result<()> {
        ensure!(view.is_writable(), "{}: {name} is read-only", self.operation);
        self.stream.check_views(self.operation, &[], &[view])
    }

    pub(super) fn float(&self, name: &str, view: View) -> Result<()> {
        ensure!(view.dtype().is_float(), "{}: {name} is {view:?}, not a floating-point matrix", self.operation);
        self.stream.check_views(self.operation, &[view], &[])
    }

    pub(super) fn matrix(&self, name: &str, view: View, dtype: DType, shape: [usize; 2]) -> Result<()> {
        let fits = view.dtype() == dtype && [view.rows(), view.cols()] == shape;
        ensure!(fits, "{}: {name} is {view:?}, not {dtype}{shape:?}", self.operation);
        self.stream.check_views(self.operation, &[view], &[])
    }

    /// Returns a contiguous view of `len` elements as one row.
    pub(super) fn flat<'a>(&self, name: &str, view: View<'a>, dtype: DType, len: usize) -> Result<View<'a>> {
        let fits = view.dtype() == dtype && view.len() == len && view.is_contiguous();
        ensure!(fits, "{}: {name} is {view:?}, not {len} contiguous elements of {dtype}", self.operation);
        self.stream.check_views(self.operation, &[view], &[])?;
        view.reshape(1, len)
    }

    /// No two views share an element.
    pub(super) fn apart(&self, views: &[(&str, View)]) -> Result<()> {
        for (index, (name, view)) in views.iter().enumerate() {
            for (other_name, other) in &views[..index] {
                ensure!(!view.overlaps(*other), "{}: {other_name} and {name} overlap", self.operation);
            }
        }
        Ok(())
    }

    /// Two views of one shape are the same elements, or share none.
    pub(super) fn same_or_apart(&self, a: (&str, View), b: (&str, View)) -> Result<()> {
        let place = |view: View| (view.address(), view.dtype(), if view.rows() > 1 { view.stride() } else { 0 });
        if place(a.1) == place(b.1) { Ok(()) } else { self.apart(&[a, b]) }
    }

    /// All views that are present have one floating-point type and shape, and an output is an input or apart from it.
    pub(super) fn elementwise(&self, inputs: &[(&str, Option<View>)], outputs: &[(&str, Option<View>)]) -> Result<()> {
        let Some((first_name, first)) = present(inputs).chain(present(outputs)).next() else { return Ok(()) };
        self.float(first_name, first)?;
        for (name, view) in present(inputs).chain(present(outputs)) {
            self.matrix(name, view, first.dtype(), [first.rows(), first.cols()])?;
        }
        for (index, output) in present(outputs).enumerate() {
            self.output(output.0, output.1)?;
            present(inputs).try_for_each(|input| self.same_or_apart(input, output))?;
            present(outputs).take(index).try_for_each(|earlier| self.apart(&[earlier, output]))?;
        }
        Ok(())
    }
}

fn present<'a>(views: &[(&'a str, Option<View<'a>>)]) -> impl Iterator<Item = (&'a str, View<'a>)> {
    views.iter().filter_map(|&(name, view)| Some((name, view?)))
}

#[cfg(test)]
mod tests {
    use crate::{DType, Device, Write, ops};

    #[test]
    fn no_output_may_hold_the_ids_targets_or_weights_that_it_is_made_from() {
        let device = Device::cpu();
        let tensors = [(); 4].map(|()| device.zeros(DType::F32, 2, 1).unwrap());
        let [a, b, c, d] = tensors.each_ref().map(|tensor| tensor.view());
        let stream = device.stream();
        let [a_as_ids, b_as_ids, c_as_ids] = [a, b, c].map(|view| view.reinterpret(DType::U32).unwrap());
        let loss = |targets, weights| ops::cross_entropy(stream, a, targets, Some(weights), b, Some(1.0));
        let lookup = |ids| ops::embedding(stream, a, ids, b, Write::Set);
        let scatter = |ids| ops::embedding_backward(stream, a, ids, b);
        let refused = [loss(a_as_ids, d), loss(b_as_ids, d), loss(c_as_ids, a), loss(c_as_ids, b)];
        for outcome in refused.into_iter().chain([lookup(b_as_ids), scatter(b_as_ids)]) {
            assert!(outcome.unwrap_err().to_string().ends_with("overlap"));
        }
        loss(c_as_ids, d).and(lookup(c_as_ids)).and(scatter(c_as_ids)).and(stream.synchronize()).unwrap();
    }
}
