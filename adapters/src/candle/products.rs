//! How a linear layer hands its weight gradient to the engine as two factors, without ever forming it.
//!
//! An operation's backward function gets only tensors from candle, and runs on the thread that called `backward`. So
//! the factors travel through a thread-local list, which exists only during that call.

use std::cell::RefCell;
use std::collections::HashSet;

use candle_core::{Tensor, TensorId};

/// A contribution `dyᵀ · x` to the gradient of a weight.
pub(super) struct Product {
    pub(super) weight: TensorId,
    pub(super) dy: Tensor,
    pub(super) x: Tensor,
}

struct Collector {
    weights: HashSet<TensorId>,
    products: Vec<Product>,
}

thread_local! {
    static COLLECTOR: RefCell<Option<Collector>> = const { RefCell::new(None) };
}

/// Puts back what was there before, even after a panic.
struct Restore(Option<Collector>);

impl Drop for Restore {
    fn drop(&mut self) {
        COLLECTOR.set(self.0.take());
    }
}

/// Runs `backward`, and returns the products that it offered for these weights.
pub(super) fn collect<T>(weights: impl Iterator<Item = TensorId>, backward: impl FnOnce() -> T) -> (T, Vec<Product>) {
    let _restore = Restore(COLLECTOR.replace(Some(Collector { weights: weights.collect(), products: Vec::new() })));
    let output = backward();
    (output, COLLECTOR.take().map_or_else(Vec::new, |collector| collector.products))
}

/// Whether the product was taken. If not, the weight is not a sharded parameter, and candle needs its gradient.
pub(super) fn offer(weight: &Tensor, dy: &Tensor, x: &Tensor) -> bool {
    COLLECTOR.with_borrow_mut(|collector| {
        let Some(collector) = collector else { return false };
        let is_sharded = collector.weights.contains(&weight.id());
        if is_sharded {
            collector.products.push(Product { weight: weight.id(), dy: dy.detach(), x: x.detach() });
        }
        is_sharded
    })
}
