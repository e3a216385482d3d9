use pulp::Arch;

use super::edge;
use crate::ops::simd::levels;
use crate::ops::testing::{Fixture, in_every_setting};
use crate::ops::{dequantize, matmul};
use crate::{DType, Device, Operand, Write};

/// Between them they leave every kind of ragged tile, and cross each block's size.
const SHAPES: [[usize; 3]; 9] = [
    [1, 1, 1],
    [7, 15, 9],
    [8, 16, 8],
    [24, 32, 17],
    [9, 33, 577],
    [50, 68, 7],
    [131, 101, 320],
    [11, 603, 31],
    [590, 5, 290],
];

fn check_all_layouts(fixture: &mut Fixture) {
    for ([m, n, k], layout) in SHAPES.into_iter().flat_map(|shape| (0..4).map(move |layout| (shape, layout))) {
        let a_t = layout & 1 != 0;
        let b_t = layout & 2 != 0;
        let a = fixture.random(if a_t { [k, m] } else { [m, k] }, 1.0);
        let b = fixture.random(if b_t { [n, k] } else { [k, n] }, 1.0);
        let term = |row: usize, col: usize, step: usize| {
            a.values[if a_t { step * m + row } else { row * k + step }]
                * b.values[if b_t { col * k + step } else { step * n + col }]
        };
        let product: Vec<f64> = (0..m * n).map(|i| (0..k).map(|step| term(i / n, i % n, step)).sum()).collect();
        let [a, b]: [Operand; 2] = [(&a, a_t), (&b, b_t)].map(|(x, t)| if t { x.view().t() } else { x.view().into() });
        for dtype in [fixture.dtype, DType::F32] {
            let set = fixture.blank(dtype, [m, n]);
            let added = fixture.random_of(dtype, [m, n], 1.0);
            matmul(fixture.device.stream(), a, b, set.view(), Write::Set).unwrap();
            matmul(fixture.device.stream(), a, b, added.view(), Write::Add).unwrap();
            let sums: Vec<f64> = product.iter().zip(&added.values).map(|(a, b)| a + b).collect();
            fixture.expect(&set, &product, 1.0 + k as f64 / 8.0);
            fixture.expect(&added, &sums, 1.0 + k as f64 / 8.0);
        }
    }
}

#[test]
fn every_vector_width_matches_f64_with_the_same_bits() {
    in_every_setting(&Device::cpu_with_threads(3), check_all_layouts);
}

#[test]
fn a_processor_without_vectors_matches_f64() {
    in_every_setting(&Device::cpu_with_threads(1), |fixture| {
        fixture.device = levels::cpu_with(Arch::Scalar);
        check_all_layouts(fixture);
    });
}

#[test]
fn fp8_gives_the_bits_of_its_values_in_every_layout() {
    in_every_setting(&Device::cpu_with_threads(1), |fixture| {
        let device = fixture.device.clone();
        let m = 51;
        let n = 59;
        let k = 301;
        let stream = device.stream();
        let scale = device.tensor(&[0.125f32], 1, 1).unwrap();
        for (a_t, b_t) in [(false, false), (false, true), (true, false), (true, true)] {
            let [a, b] = [if a_t { [k, m] } else { [m, k] }, if b_t { [n, k] } else { [k, n] }].map(|[rows, cols]| {
                let bytes: Vec<u8> =
                    (0..rows * cols).map(|_| ((fixture.uniform() + 1.0) * 128.0) as u8 & 0xbf).collect();
                let codes = device.zeros(DType::F8E4M3, rows, cols).unwrap();
                let values = fixture.blank(DType::F32, [rows, cols]);
                stream.write(codes.view().reinterpret(DType::U8).unwrap(), &bytes).unwrap();
                dequantize(stream, codes.view(), scale.view(), values.view()).unwrap();
                (codes, values)
            });
            let narrow = [&a, &b].map(|(codes, _)| codes.view().scaled(scale.view()));
            let [narrow, wide] = [narrow, [&a, &b].map(|(_, values)| values.view().into())].map(|[a, b]| {
                let out = fixture.blank(DType::F32, [m, n]);
                matmul(stream, if a_t { a.t() } else { a }, if b_t { b.t() } else { b }, out.view(), Write::Set)
                    .unwrap();
                fixture.read(&out)
            });
            assert!(narrow == wide && wide.iter().any(|&sum| sum != 0.0));
        }
    });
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
