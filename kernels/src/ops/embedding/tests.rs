use super::*;
use crate::Device;
use crate::ops::testing::{Fixture, in_every_setting};
use crate::test_support::on_both_devices;

/// Tokens, rows of the table, and columns.
const CASES: [[usize; 3]; 4] = [[0, 3, 4], [9, 1, 5], [1500, 900, 37], [40, 11, 2104]];

/// Low ids come often, as in text, and some never.
fn random_ids(fixture: &mut Fixture, tokens: usize, known: usize) -> Vec<u32> {
    (0..tokens).map(|_| (fixture.uniform().powi(4) * (known as f64 - 0.5)) as u32).collect()
}

fn rows_are_looked_up_or_added(device: &Device) {
    in_every_setting(device, |fixture| {
        for [tokens, known, cols] in CASES {
            let table_type = if cols == 37 { DType::F32 } else { fixture.dtype };
            let table = fixture.random_of(table_type, [known, cols], 1.0);
            let ids = random_ids(fixture, tokens, known);
            let set = fixture.blank(fixture.dtype, [tokens, cols]);
            let added = fixture.random([tokens, cols], 1.0);
            for (out, write) in [(&set, Write::Set), (&added, Write::Add)] {
                embedding(fixture.device.stream(), table.view(), fixture.indices(&ids).view(), out.view(), write)
                    .unwrap();
                let old = |i: usize| if write == Write::Add { out.values[i] } else { 0.0 };
                let expected =
                    (0..tokens * cols).map(|i| old(i) + table.values[ids[i / cols] as usize * cols + i % cols]);
                fixture.expect(out, &expected.collect::<Vec<_>>(), 0.1);
            }
        }
    });
}

fn gradients_are_added_in_token_order(device: &Device) {
    in_every_setting(device, |fixture| {
        for [tokens, known, cols] in CASES {
            let d_out = fixture.random([tokens, cols], 1.0);
            let mut ids = random_ids(fixture, tokens, known);
            for id in ids.iter_mut().step_by(7) {
                *id = IGNORED;
            }
            let d_table = fixture.random_of(DType::F32, [known, cols], 1.0);
            embedding_backward(fixture.device.stream(), d_out.view(), fixture.indices(&ids).view(), d_table.view())
                .unwrap();
            let mut expected = d_table.values.clone();
            for (i, &d) in d_out.values.iter().enumerate().filter(|(i, _)| ids[i / cols] != IGNORED) {
                let sum = &mut expected[ids[i / cols] as usize * cols + i % cols];
                *sum = f64::from(*sum as f32 + d as f32);
            }
            assert!(fixture.read(&d_table) == expected);
        }
    });
}

fn an_id_beyond_the_table_does_not_pass_for_a_number(device: &Device) {
    let [table, out] = [(); 2].map(|()| device.zeros(DType::F32, 1, 2).unwrap());
    let ids = device.tensor(&[4_000_000_000u32], 1, 1).unwrap();
    embedding(device.stream(), table.view(), ids.view(), out.view(), Write::Set).unwrap();
    embedding_backward(device.stream(), out.view(), ids.view(), table.view()).unwrap();
    match device.stream().read::<f32>(out.view()) {
        Ok(values) => assert!(device.is_cuda() && values.iter().all(|value| value.is_nan())),
        Err(error) => assert_eq!(error.to_string(), "embedding: id 4000000000 of token 0 is not below 1"),
    }
}

on_both_devices!(
    rows_are_looked_up_or_added,
    gradients_are_added_in_token_order,
    an_id_beyond_the_table_does_not_pass_for_a_number
);
