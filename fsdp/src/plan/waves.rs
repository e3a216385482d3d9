//! Which rank transforms which of an optimizer's whole matrices.
//!
//! One bucket has too few matrices to keep many ranks busy. So buckets are taken in **waves**, each of which ends as soon
//! as its matrices can be divided about evenly. All ranks work this out alike.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ops::Range;

use crate::ParamSpec;

/// The share of the ranks' time that a wave should fill.
const EVEN_ENOUGH: f64 = 0.9;
/// A wave also ends once a rank keeps so many elements of its buckets, which bounds its memory.
const MOST_KEPT_ELEMENTS: usize = 1 << 28;
/// So many elements of small matrices keep a GPU busy.
const ELEMENTS_AT_ONCE: usize = 1 << 26;
const MOST_MATRICES_AT_ONCE: usize = 1 << 10;

/// Some matrices of one parameter, which one rank transforms together.
#[derive(Clone, Debug)]
pub(crate) struct Job {
    pub(crate) param: usize,
    pub(crate) matrices: Range<usize>,
    /// Of one of them.
    pub(crate) shape: [usize; 2],
    /// Its place among all ranks, in the order of their shards.
    pub(crate) owner: usize,
}

impl Job {
    /// Those of a parameter of at least two dimensions. They have no owners yet.
    pub(super) fn all_of(param: &ParamSpec, ranks: usize) -> Vec<Self> {
        let [.., rows, cols] = param.shape[..] else { return Vec::new() };
        let count = param.elements() / (rows * cols).max(1);
        let at_once = (ELEMENTS_AT_ONCE / (rows * cols).max(1)).min(count / ranks).clamp(1, MOST_MATRICES_AT_ONCE);
        let job = |first: usize| Self {
            param: param.index,
            matrices: first..count.min(first + at_once),
            shape: [rows, cols],
            owner: 0,
        };
        (0..count).step_by(at_once).map(job).collect()
    }

    /// Counted through the whole tensor.
    pub(crate) fn elements(&self) -> Range<usize> {
        let of_one = self.shape[0] * self.shape[1];
        self.matrices.start * of_one..self.matrices.end * of_one
    }

    /// As in Muon: a product with its own transpose, and about two products of such squares.
    fn cost(&self) -> u128 {
        let side = self.shape[0].min(self.shape[1]) as u128;
        side * (self.elements().len() as u128 + 2 * self.matrices.len() as u128 * side * side)
    }
}

/// Gives each job, from the longest down, to the rank with the least work. Returns whether the wave is full, if a rank
/// keeps so many elements of it.
pub(super) fn assign(jobs: &mut [Job], ranks: usize, kept_elements: usize) -> bool {
    jobs.sort_by_key(|job| Reverse(job.cost()));
    let mut loads = BinaryHeap::from_iter((0..ranks.min(jobs.len())).map(|rank| Reverse((0u128, rank))));
    for job in &mut *jobs {
        let Reverse((load, rank)) = loads.pop().unwrap_or_default();
        job.owner = rank;
        loads.push(Reverse((load + job.cost(), rank)));
    }
    let longest = loads.iter().map(|Reverse((load, _))| *load).max().unwrap_or(0);
    let all: u128 = jobs.iter().map(Job::cost).sum();
    kept_elements >= MOST_KEPT_ELEMENTS || all as f64 >= EVEN_ENOUGH * ranks as f64 * longest as f64
}
