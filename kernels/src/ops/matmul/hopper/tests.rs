//! The kernel is called directly, since `matmul` gives it only large products.

use super::*;
use crate::operand::OperandInternals;
use crate::ops::fp8::Fragments;
use crate::ops::testing::{Fixture, scale_for};
use crate::ops::{
    Activation, Quantized, QuantizedGlu, convert, dequantize, fill, glu, glu_backward, matmul, quantize, swiglu,
    swiglu_backward,
};
use crate::stream::StreamInternals;
use crate::{Device, Tensor};

/// Ragged in each direction; more k-tiles than an epilogue has slices, and fewer; more tiles than a group, and than
/// their pipeline holds.
const SHAPES: [[usize; 3]; 3] = [[8, 8, 8], [264, 264, 1160], [2312, 264, 24]];

/// Runs `test` on strided matrices of both 16-bit types, if the GPU is a Hopper.
fn on_hopper(test: impl Fn(&mut Fixture, &CudaStream)) {
    let device = Device::cuda(0).unwrap();
    let gpu = device.stream().cuda().unwrap();
    assert_eq!(gpu.context().architecture(), 90, "this test needs a Hopper GPU");
    for dtype in [DType::BF16, DType::F16] {
        test(&mut Fixture::new(&device, dtype, 8), gpu);
    }
}

/// On few clusters, so that each takes several tiles.
fn run(gpu: &CudaStream, gemm: Option<Gemm>, panels: usize) {
    let gemm = gemm.unwrap();
    Gemm { variant: Variant { panels, ..gemm.variant }, clusters: 2, ..gemm }.launch(gpu).unwrap();
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn cuda_products_match_f64_for_every_layout_and_epilogue() {
    on_hopper(|fixture, gpu| {
        for [m, n, k] in SHAPES {
            // The layout concerns only the operands, so one type is enough for the rarer ones.
            let layouts = [[true, false], [false, true], [false, false], [true, true]];
            for transposed in layouts.into_iter().take(if fixture.dtype == DType::BF16 { 4 } else { 1 }) {
                let case = super::super::tests::Case::new(fixture, [m, n, k], transposed);
                let [a, b] = case.operands();
                for panels in [3, 4] {
                    let narrow = fixture.blank(fixture.dtype, [m, n]);
                    let wide = fixture.blank(DType::F32, [m, n]);
                    let added = fixture.random_of(DType::F32, [m, n], 1.0);
                    let epilogues = [Epilogue::Store16, Epilogue::StoreF32(Write::Set), Epilogue::StoreF32(Write::Add)];
                    for (epilogue, out) in epilogues.into_iter().zip([&narrow, &wide, &added]) {
                        run(gpu, Gemm::new(gpu, epilogue, a, b, out.view(), None), panels);
                    }
                    fixture.expect(&narrow, &case.product, case.size);
                    fixture.expect(&wide, &case.product, case.size);
                    fixture.expect(&added, &case.added_to(&added), case.size);
                }
            }
        }
    });
}

/// The whole product is taken as its first terms, extended by the others.
#[test]
#[ignore = "needs a Hopper GPU"]
fn cuda_extended_products_match_f64() {
    on_hopper(|fixture, gpu| {
        for ([m, n, k], extra) in [([264, 264, 1160], 16), ([2312, 264, 104], 80)] {
            for transposed in [[false, true], [false, false]] {
                let case = super::super::tests::Case::new(fixture, [m, n, k], transposed);
                let [a, b] = case.operands();
                let a = a.slice_cols(0..k - extra).unwrap().extended(a.slice_cols(k - extra..k).unwrap());
                let b = b.slice_rows(0..k - extra).unwrap().extended(b.slice_rows(k - extra..k).unwrap());
                let out = fixture.blank(fixture.dtype, [m, n]);
                run(gpu, Gemm::new(gpu, Epilogue::Store16, a, b, out.view(), None), 4);
                fixture.expect(&out, &case.product, case.size);
            }
        }
    });
}

/// Both sides sum a product in the same order, and the separate kernels are checked against f64 and finite differences.
#[test]
#[ignore = "needs a Hopper GPU"]
fn cuda_gated_epilogues_give_the_bits_of_the_separate_kernels() {
    on_hopper(|fixture, gpu| {
        let stream = &fixture.device.stream().clone();
        let kind = if fixture.dtype == DType::BF16 { Activation::Silu } else { Activation::GeluTanh };
        for [m, n, k] in SHAPES {
            let size = 3.0 / (k as f64).sqrt();
            let x = fixture.random([m, k], 3.0);
            let up = fixture.random([2 * n, k], size);
            let down = fixture.random([k, n], size);
            let [fused, apart] = [(); 2].map(|()| [2 * n, n].map(|cols| fixture.blank(fixture.dtype, [m, cols])));
            let [gate_up, out] = fused.each_ref().map(|x| x.view());
            let [gate_up_apart, out_apart] = apart.each_ref().map(|x| x.view());
            let compare = |fixture: &mut Fixture, pass: &str| {
                for (fused, apart) in fused.iter().zip(&apart) {
                    assert!(
                        fixture.read(fused) == fixture.read(apart),
                        "{pass}: {:?} of {:?}",
                        fused.view(),
                        [m, n, k]
                    );
                }
            };

            run(gpu, Gemm::new(gpu, Epilogue::Glu(kind), x.view().into(), up.view().t(), out, Some(gate_up)), 4);
            run(gpu, Gemm::new(gpu, Epilogue::Store16, x.view().into(), up.view().t(), gate_up_apart, None), 4);
            glu(stream, kind, gate_up_apart, out_apart).unwrap();
            compare(fixture, "forward");

            for panels in [3, 4] {
                let dy = x.view().into();
                let down = down.view().into();
                for gate_up in [gate_up, gate_up_apart] {
                    matmul(stream, x.view(), up.view().t(), gate_up, Write::Set).unwrap();
                }
                run(gpu, Gemm::new(gpu, Epilogue::GluBackward(kind), dy, down, out, Some(gate_up)), panels);
                run(gpu, Gemm::new(gpu, Epilogue::Store16, dy, down, out_apart, None), 4);
                glu_backward(stream, kind, gate_up_apart, out_apart, Some(out_apart)).unwrap();
                compare(fixture, "backward");
            }
        }
    });
}

/// An FP8 matrix of whole numbers up to ±3 times `scale`, and those values. Tensor cores sum such products exactly.
fn small_fp8(fixture: &mut Fixture, [rows, cols]: [usize; 2], scale: f32) -> ([Tensor; 2], Vec<f64>) {
    let values: Vec<f64> = (0..rows * cols).map(|_| (3.4 * fixture.uniform()).round() * f64::from(scale)).collect();
    let wide = fixture.matrix(DType::F32, [rows, cols], &values);
    let scale = fixture.device.tensor(&[scale], 1, 1).unwrap();
    let codes = fixture.device.zeros(DType::F8E4M3, rows, cols).unwrap();
    quantize(fixture.device.stream(), wide.view(), scale.view(), codes.view(), None).unwrap();
    ([codes, scale], values)
}

#[test]
#[ignore = "needs a Hopper GPU"]
fn cuda_fp8_products_are_exact_and_gated_units_are_rounded_once() {
    on_hopper(|fixture, gpu| {
        let stream = &fixture.device.stream().clone();
        for [m, n, k] in [[8, 64, 16], [136, 208, 2320], [17_160, 64, 48]] {
            let [([x, x_scale], left), ([w, w_scale], right)] =
                [(m, 0.5), (2 * n, 1.0 / 64.0)].map(|(rows, scale)| small_fp8(fixture, [rows, k], scale));
            let weight = |rows| w.view().slice_rows(0..rows).unwrap().scaled(w_scale.view()).t();
            let gemm = |epilogue, rows, out, gate_up| {
                Gemm::new(gpu, epilogue, x.view().scaled(x_scale.view()), weight(rows), out, gate_up)
            };
            let dot = |i: usize| left[i / n * k..][..k].iter().zip(&right[i % n * k..]).map(|(a, b)| a * b).sum();
            let product: Vec<f64> = (0..m * n).map(dot).collect();
            let narrow = fixture.blank(fixture.dtype, [m, n]);
            run(gpu, gemm(Epilogue::Store16, n, narrow.view(), None), 3);
            fixture.expect(&narrow, &product, 0.0);

            // The reference is the separate kernels, in fp32.
            let [gate_up, gate_up_apart] = [(); 2].map(|()| fixture.blank(fixture.dtype, [m, 2 * n]));
            let [exact_gate_up, exact_out] = [2 * n, n].map(|cols| fixture.blank(DType::F32, [m, cols]));
            run(gpu, gemm(Epilogue::Store16, 2 * n, gate_up_apart.view(), None), 4);
            convert(stream, gate_up_apart.view(), exact_gate_up.view(), Write::Set).unwrap();
            let workspace = fixture.blank(fixture.dtype, [1, QuantizedGlu::workspace_len(m, n)]);
            let wide = workspace.view().slice(0..m * n).unwrap().reshape(m, n).unwrap();
            let gated = |epilogue, rows| gemm(epilogue, rows, wide, Some(gate_up.view())).unwrap();

            swiglu(stream, exact_gate_up.view(), exact_out.view()).unwrap();
            let exact = fixture.read(&exact_out);
            check_fragments(fixture, gpu, gated(Epilogue::Glu(Activation::Silu), 2 * n), 4, &exact);
            assert!(fixture.read(&gate_up) == fixture.read(&gate_up_apart));

            convert(stream, narrow.view(), exact_out.view(), Write::Set).unwrap();
            swiglu_backward(stream, exact_gate_up.view(), exact_out.view(), None).unwrap();
            let exact = fixture.read(&exact_gate_up);
            for panels in [3, 4] {
                check_fragments(fixture, gpu, gated(Epilogue::GluBackward(Activation::Silu), n), panels, &exact);
            }
            fixture.read(&workspace);
        }
    });
}

/// Runs a gated `gemm` in FP8, and joins its fragments.
fn check_fragments(fixture: &mut Fixture, gpu: &CudaStream, gemm: Gemm, panels: usize, exact: &[f64]) {
    let device = fixture.device.clone();
    let stream = device.stream();
    let [rows, width] = gemm.shape();
    let cols = exact.len() / rows;
    let padded = rows.next_multiple_of(16) + 16;
    let scale = device.zeros(DType::F32, 1, 1).unwrap();
    let [plain, transposed] = [[rows, cols], [cols, padded]].map(|[rows, cols]| {
        let codes = device.zeros(DType::F8E4M3, rows, cols).unwrap();
        stream.write(codes.view().reinterpret(DType::U8).unwrap(), &vec![u8::MAX; rows * cols]).unwrap();
        codes
    });
    let workspace = gemm.out.unwrap();
    run(gpu, Some(Gemm { fitted: scale.view().address(), ..gemm }), panels);
    let out = Quantized { scale: scale.view(), plain: plain.view(), transposed: Some(transposed.view()) };
    out.join(gpu, workspace, if cols == width { Fragments::Plain } else { Fragments::GatesAndUps }).unwrap();

    let fitting = scale_for(exact);
    assert_eq!(stream.read::<f32>(scale.view()).unwrap(), [fitting as f32]);
    let [plain, transposed] = [plain, transposed].map(|codes| {
        let values = fixture.blank(DType::F32, [codes.view().rows(), codes.view().cols()]);
        dequantize(stream, codes.view(), scale.view(), values.view()).unwrap();
        fixture.read(&values)
    });
    for (index, (found, exact)) in plain.iter().zip(exact).enumerate() {
        // Half a step of FP8. Where its steps are even, a value is rounded twice, which adds half of that.
        let allowed = (exact.abs() / 16.0).max(1.5 * fitting / 1024.0);
        assert!((found - exact).abs() <= allowed, "element {index} of [{rows}, {cols}] is {found}, not {exact}");
    }
    let flipped = (0..cols * padded).map(|i| plain.get(i % padded * cols + i / padded).copied().unwrap_or(0.0));
    assert!(transposed.into_iter().eq(flipped));
}

/// Equal terms are the worst case for a 14-bit sum. In one run of 32,768, the later ones would not reach it at all.
#[test]
#[ignore = "needs a Hopper GPU"]
fn cuda_long_fp8_sums_and_weight_gradients_keep_their_last_terms() {
    on_hopper(|fixture, _| {
        let stream = fixture.device.stream();
        let side = 2048;
        let zeros = |dtype, cols| fixture.device.zeros(dtype, side, cols).unwrap();
        let one = fixture.device.tensor(&[1.0f32], 1, 1).unwrap();
        let sums = zeros(DType::F32, side);
        for (k, dtype, value) in [(32_768, fixture.dtype, 1.0), (LONGEST_FP8_SUM, DType::F32, 1.875)] {
            let wide = zeros(fixture.dtype, k);
            let codes = zeros(DType::F8E4M3, k);
            let out = zeros(dtype, side);
            fill(stream, wide.view(), value).unwrap();
            quantize(stream, wide.view(), one.view(), codes.view(), None).unwrap();
            let equal = codes.view().scaled(one.view());
            matmul(stream, equal, equal.t(), out.view(), Write::Set).unwrap();
            convert(stream, out.view(), sums.view(), Write::Set).unwrap();
            let exact = k as f32 * value * value;
            // cuBLASLt too sums each few terms in 14 bits, which matters only if they need more.
            let allowed = if value == 1.0 { 0.0 } else { exact / 256.0 };
            for sum in stream.read::<f32>(sums.view()).unwrap() {
                assert!((sum - exact).abs() <= allowed, "{k} terms into {dtype} give {sum}, not {exact}");
            }
        }
    });
}

#[test]
#[ignore = "needs NVRTC"]
fn nvrtc_compiles_every_epilogue() {
    let variants = [
        (DType::F16, [false, true], Epilogue::Store16, 3),
        (DType::BF16, [true, false], Epilogue::StoreF32(Write::Add), 4),
        (DType::BF16, [true, false], Epilogue::Segments, 4),
        (DType::BF16, [false, true], Epilogue::Glu(Activation::Silu), 4),
        (DType::F16, [false, false], Epilogue::GluBackward(Activation::Silu), 3),
        (DType::BF16, [false, false], Epilogue::GluBackward(Activation::GeluTanh), 4),
        (DType::BF16, [false, true], Epilogue::Exponentials, 4),
    ];
    let variants = variants.map(|(dtype, transposed, epilogue, panels)| Variant {
        dtype,
        fp8: false,
        transposed,
        epilogue,
        panels,
        grouped: Grouped::No,
        extended: false,
    });
    let grouped = [(0, Grouped::Rows), (1, Grouped::Sums), (3, Grouped::Rows)];
    let grouped = grouped.map(|(index, grouped)| Variant { grouped, ..variants[index] });
    let narrow =
        variants.into_iter().filter(|variant| !matches!(variant.epilogue, Epilogue::StoreF32(_) | Epilogue::Segments));
    let in_fp8 = narrow.map(|variant| Variant { fp8: true, transposed: [false, true], ..variant });
    let grouped_in_fp8 = Variant { fp8: true, ..grouped[2] };
    let grouped = grouped.into_iter().chain([grouped_in_fp8, Variant { extended: true, ..variants[0] }]);
    let used = variants.into_iter().chain(in_fp8).chain(grouped).filter(|_| variant::nvrtc_is_recent());
    crate::test_support::assert_compile(used.map(Variant::program));
}
