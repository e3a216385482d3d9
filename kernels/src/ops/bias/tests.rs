use super::*;
use crate::ops::testing::in_every_setting;
use crate::test_support::on_both_devices;
use crate::{DType, Device};

fn every_row_gets_the_bias(device: &Device) {
    in_every_setting(device, |fixture| {
        for ([rows, cols], dtype) in [([5, 37], DType::F32), ([33, 2104], fixture.dtype)] {
            let x = fixture.random([rows, cols], 1.0);
            let bias = fixture.random_of(dtype, [1, cols], 1.0);
            add_bias(fixture.device.stream(), x.view(), bias.view()).unwrap();
            fixture.expect(&x, &(0..rows * cols).map(|i| x.values[i] + bias.values[i % cols]).collect::<Vec<_>>(), 0.1);
        }
    });
}

on_both_devices!(every_row_gets_the_bias);
