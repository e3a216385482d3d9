use super::*;
use crate::ops::testing::in_every_setting;
use crate::test_support::on_both_devices;
use crate::{DType, Device};

fn convert_rounds_once_to_nearest(device: &Device) {
    in_every_setting(device, |fixture| {
        for (dtype, shape) in [(DType::F32, [3, 30_001]), (DType::BF16, [5, 64]), (DType::F16, [7, 13])] {
            let src = fixture.random(shape, 9.0);
            let set = fixture.blank(dtype, shape);
            let added = fixture.random_of(dtype, shape, 9.0);
            convert(fixture.device.stream(), src.view(), set.view(), Write::Set).unwrap();
            convert(fixture.device.stream(), src.view(), added.view(), Write::Add).unwrap();
            let rounded = |value: f64| f64::from(dtype.round(value as f32));
            assert!(fixture.read(&set).into_iter().eq(src.values.iter().map(|&value| rounded(value))));
            assert!(
                fixture.read(&added).into_iter().eq(src.values.iter().zip(&added.values).map(|(a, b)| rounded(a + b)))
            );
        }
    });
}

fn ties_overflows_and_nans_convert_as_ieee_says(device: &Device) {
    let edges =
        [1.003_906_2, 1.011_718_8, 1.000_488_3, 65_520.0, f32::MAX, -0.0, 1e-40, 3e-8, f32::from_bits(0x7f80_0001)];
    let src = device.tensor(&edges, 1, edges.len()).unwrap();
    for dtype in [DType::BF16, DType::F16] {
        let [narrow, wide] = [dtype, DType::F32].map(|dtype| device.zeros(dtype, 1, edges.len()).unwrap());
        convert(device.stream(), src.view(), narrow.view(), Write::Set).unwrap();
        convert(device.stream(), narrow.view(), wide.view(), Write::Set).unwrap();
        for (found, edge) in device.stream().read::<f32>(wide.view()).unwrap().into_iter().zip(edges) {
            assert!(
                found.to_bits() == dtype.round(edge).to_bits() || found.is_nan() && edge.is_nan(),
                "{edge} in {dtype}"
            );
        }
    }
}

fn scale_multiplies_in_place(device: &Device) {
    in_every_setting(device, |fixture| {
        let x = fixture.random([5, 2077], 1.0);
        scale(fixture.device.stream(), x.view(), 6.5).unwrap();
        fixture.expect(&x, &x.values.iter().map(|value| value * 6.5).collect::<Vec<_>>(), 0.1);
    });
}

on_both_devices!(
    scale_multiplies_in_place,
    convert_rounds_once_to_nearest,
    ties_overflows_and_nans_convert_as_ieee_says
);

#[test]
fn views_that_overlap_in_part_are_refused() {
    let device = Device::cpu();
    let tensor = device.zeros(DType::F32, 1, 8).unwrap();
    let [a, b] = [0..4, 2..6].map(|range| tensor.view().slice(range).unwrap());
    let error = convert(device.stream(), a, b, Write::Add).unwrap_err();
    assert_eq!(error.to_string(), "convert: src and dst overlap");
}

#[test]
#[ignore = "needs a CUDA GPU"]
fn cuda_offsets_reach_beyond_four_billion_elements() {
    let device = Device::cuda(0).unwrap();
    let len = (1 << 32) + 11;
    let stream = device.stream();
    let [a, b] = [(); 2].map(|()| device.zeros(DType::BF16, 1, len).unwrap());
    let [a_end, b_end] = [&a, &b].map(|tensor| tensor.view().slice(len - 2..len).unwrap());
    crate::ops::fill(stream, a.view(), 3.0).unwrap();
    crate::ops::fill(stream, a_end.slice(1..2).unwrap(), 5.0).unwrap();
    convert(stream, a.view(), b.view(), Write::Add).unwrap();
    assert_eq!(stream.read::<crate::bf16>(b_end).unwrap(), [3.0, 5.0].map(crate::bf16::from_f32));
}
