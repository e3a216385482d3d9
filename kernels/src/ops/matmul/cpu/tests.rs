use pulp::Arch;

use super::edge;
use crate::ops::matmul;
use crate::ops::simd::levels;
use crate::ops::testing::{Lab, results};
use crate::{DType, Device, Operand, Write};

/// Between them they leave every kind of ragged tile, and cross each block's size.
const SHAPES: [[usize; 3]; 9] = [
    [1, 1, 1],
    [7, 15, 9],
    [8, 16, 8],
    [24, 32, 17],
    [9, 33, 289],
    [50, 68, 7],
    [101, 149, 600],
    [11, 603, 31],
    [590, 10, 300],
];

fn check_all_layouts(lab: &mut Lab) {
    for ([m, n, k], layout) in SHAPES.into_iter().flat_map(|shape| (0..4).map(move |layout| (shape, layout))) {
        let (a_t, b_t) = (layout & 1 != 0, layout & 2 != 0);
        let (a, b) =
            (lab.random(if a_t { [k, m] } else { [m, k] }, 1.0), lab.random(if b_t { [n, k] } else { [k, n] }, 1.0));
        let term = |row: usize, col: usize, step: usize| {
            a.values[if a_t { step * m + row } else { row * k + step }]
                * b.values[if b_t { col * k + step } else { step * n + col }]
        };
        let product: Vec<f64> = (0..m * n).map(|i| (0..k).map(|step| term(i / n, i % n, step)).sum()).collect();
        let [a, b]: [Operand; 2] = [(&a, a_t), (&b, b_t)].map(|(x, t)| if t { x.view().t() } else { x.view().into() });
        for dtype in [lab.dtype, DType::F32] {
            let (set, added) = (lab.blank(dtype, [m, n]), lab.random_of(dtype, [m, n], 1.0));
            matmul(lab.device.stream(), a, b, set.view(), Write::Set).unwrap();
            matmul(lab.device.stream(), a, b, added.view(), Write::Add).unwrap();
            let sums: Vec<f64> = product.iter().zip(&added.values).map(|(a, b)| a + b).collect();
            lab.expect(&set, &product, 1.0 + k as f64 / 8.0);
            lab.expect(&added, &sums, 1.0 + k as f64 / 8.0);
        }
    }
}

#[test]
fn every_vector_width_matches_f64_with_the_same_bits() {
    let runs = results(&Device::cpu_with_threads(3), check_all_layouts);
    assert!(runs.iter().all(|[widest, narrowest]| widest == narrowest));
}

#[test]
fn a_processor_without_vectors_matches_f64() {
    results(&levels::cpu_with(Arch::Scalar), check_all_layouts);
}

#[test]
fn parts_cover_a_side_and_none_is_empty() {
    for len in 1..700usize {
        for parts in 1..=len.div_ceil(super::NARROWEST_PART) {
            let edges: Vec<_> = (0..=parts).map(|index| edge(len, parts, index)).collect();
            assert!(edges[0] == 0 && edges[parts] == len && edges.is_sorted_by(|a, b| a < b), "{edges:?}");
        }
    }
}
