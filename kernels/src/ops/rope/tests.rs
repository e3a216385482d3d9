use super::*;
use crate::Device;
use crate::ops::testing::in_every_setting;
use crate::test_support::on_both_devices;

fn pairs_turn_by_their_position_and_back(device: &Device) {
    const KNOWN: usize = 7;
    in_every_setting(device, |lab| {
        for (tokens, heads, head_dim) in [(10, 3, 2), (15, 2, 38), (300, 5, 64)] {
            let (half, cols) = (head_dim / 2, heads * head_dim);
            let table = lab.random_of(DType::F32, [KNOWN, head_dim], 1.0);
            let shuffled: Vec<u32> = (0..tokens).map(|token| (token * 3 % KNOWN) as u32).collect();
            let per_token = lab.indices(&shuffled);
            for (positions, sign) in [(Positions::Sequences(5), 1.0), (Positions::PerToken(per_token.view()), -1.0)] {
                let (x, turn) = (lab.random([tokens, cols], 1.0), if sign > 0.0 { rope } else { rope_backward });
                turn(lab.device.stream(), x.view(), table.view(), positions).unwrap();
                let turned = |i: usize| {
                    let position = if sign > 0.0 { i / cols % 5 } else { shuffled[i / cols] as usize };
                    let [cos, sin] = [0, half].map(|offset| table.values[position * head_dim + offset + i % half]);
                    let partner = if i % head_dim < half { -x.values[i + half] } else { x.values[i - half] };
                    x.values[i] * cos + partner * sin * sign
                };
                lab.expect(&x, &(0..tokens * cols).map(turned).collect::<Vec<_>>(), 0.3);
            }
        }
    });
}

fn a_position_beyond_the_table_does_not_pass_for_a_number(device: &Device) {
    let [x, table] = [(); 2].map(|()| device.tensor(&[1.0f32, 0.0], 1, 2).unwrap());
    assert!(rope(device.stream(), x.view(), table.view(), Positions::Sequences(2)).is_err());
    let position = device.tensor(&[1u32], 1, 1).unwrap();
    rope(device.stream(), x.view(), table.view(), Positions::PerToken(position.view())).unwrap();
    match device.stream().read::<f32>(x.view()) {
        Ok(values) => assert!(device.is_cuda() && values.iter().all(|value| value.is_nan())),
        Err(error) => assert_eq!(error.to_string(), "rope: position 1 of token 0 is not below 1"),
    }
}

on_both_devices!(pairs_turn_by_their_position_and_back, a_position_beyond_the_table_does_not_pass_for_a_number);
