use super::*;
use crate::Device;
use crate::ops::testing::in_every_setting;
use crate::test_support::on_both_devices;

fn slices_are_added_in_the_stated_order(device: &Device) {
    in_every_setting(device, |fixture| {
        for (len, interleave, order) in
            [(70_001, 6, [0, 1, 2, 3, 4, 5]), (37, 2, [0, 3, 1, 4, 2, 5]), (8, 3, [0, 2, 4, 1, 3, 5])]
        {
            let src = fixture.random([6, len], 100.0);
            let added = fixture.random_of(DType::F32, [1, len], 1.0);
            let set = fixture.blank(DType::F32, [1, len]);
            for (dst, write) in [(&set, Write::Set), (&added, Write::Add)] {
                sum_slices(fixture.device.stream(), src.view(), dst.view(), write, interleave).unwrap();
                let start = |col: usize| if write == Write::Add { dst.values[col] as f32 } else { 0.0 };
                let sum = |col| order.iter().fold(start(col), |sum, row| sum + src.values[row * len + col] as f32);
                assert!(fixture.read(dst).into_iter().eq((0..len).map(|col| f64::from(sum(col)))));
            }
            assert!(sum_slices(fixture.device.stream(), src.view(), set.view(), Write::Set, 4).is_err());
        }
    });
}

fn rows_are_summed_down_each_column(device: &Device) {
    in_every_setting(device, |fixture| {
        for [rows, cols] in [[0, 3], [1, 1], [777, 45], [3, 4100]] {
            let src = fixture.random([rows, cols], 1.0);
            let added = fixture.random_of(DType::F32, [1, cols], 1.0);
            let set = fixture.blank(DType::F32, [1, cols]);
            sum_rows(fixture.device.stream(), src.view(), set.view(), Write::Set).unwrap();
            sum_rows(fixture.device.stream(), src.view(), added.view(), Write::Add).unwrap();
            let sums: Vec<f64> = (0..cols).map(|col| src.values.iter().skip(col).step_by(cols).sum()).collect();
            let size = 1.0 + rows as f64 / 10.0;
            fixture.expect(&set, &sums, size);
            fixture.expect(&added, &sums.iter().zip(&added.values).map(|(a, b)| a + b).collect::<Vec<_>>(), size);
        }
    });
}

fn parts_are_summed_with_the_own_one_in_its_place(device: &Device) {
    in_every_setting(device, |fixture| {
        for (count, len, own_index) in [(1, 5, 0), (2, 4100, 1), (5, 37, 2)] {
            let parts = fixture.random([count, len], 1.0);
            let own = fixture.random([1, len], 1.0);
            let others = |col: usize| {
                (0..count).filter(|&part| part != own_index).map(|part| parts.values[part * len + col]).sum::<f64>()
            };
            let sums = Vec::from_iter((0..len).map(|col| own.values[col] + others(col)));
            sum_parts(fixture.device.stream(), parts.view(), own_index, own.view(), own.view()).unwrap();
            fixture.expect(&own, &sums, 2.0);
        }
    });
}

on_both_devices!(
    parts_are_summed_with_the_own_one_in_its_place,
    slices_are_added_in_the_stated_order,
    rows_are_summed_down_each_column
);
