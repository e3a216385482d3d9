use super::*;
use crate::Device;
use crate::ops::testing::in_every_setting;
use crate::test_support::on_both_devices;

fn rows_keep_their_values_and_end_in_zeros(device: &Device) {
    in_every_setting(device, |fixture| {
        for (cols, padded) in [(1, 1), (5, 8), (301, 320), (302, 333)] {
            let src = fixture.random([7, cols], 9.0);
            let dst = fixture.blank(fixture.dtype, [7, padded]);
            pad(fixture.device.stream(), src.view(), dst.view()).unwrap();
            let zeros = vec![0.0; padded - cols];
            let expected = Vec::from_iter(src.values.chunks(cols).flat_map(|row| [row, &zeros].concat()));
            assert_eq!(fixture.read(&dst), expected);
        }
    });
}

fn bytes_move_from_any_address(device: &Device) {
    let bytes = Vec::from_iter((0..5 * 101).map(|at| (at % 255 + 1) as u8));
    let src = device.tensor(&bytes, 5, 101).unwrap();
    let dst = device.tensor(&[7u8; 5 * 112], 5, 112).unwrap();
    pad(device.stream(), src.view(), dst.view()).unwrap();
    let expected = Vec::from_iter(bytes.chunks(101).flat_map(|row| [row, &[0; 11]].concat()));
    assert_eq!(device.stream().read::<u8>(dst.view()).unwrap(), expected);
    assert!(pad(device.stream(), dst.view(), src.view()).is_err());
}

on_both_devices!(rows_keep_their_values_and_end_in_zeros, bytes_move_from_any_address);
