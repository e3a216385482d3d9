use super::*;
use crate::Device;
use crate::ops::testing::in_every_setting;
use crate::tensor::ViewInternals;
use crate::test_support::on_both_devices;

fn pairs_turn_by_their_position_and_back(device: &Device) {
    const KNOWN: usize = 7;
    in_every_setting(device, |fixture| {
        for (tokens, heads, head_dim, rotary_dim) in
            [(10, 3, 2, 2), (15, 2, 38, 38), (300, 5, 64, 64), (20, 5, 128, 96), (9, 3, 21, 16)]
        {
            let half = rotary_dim / 2;
            let cols = heads * head_dim;
            let table = fixture.random_of(DType::F32, [KNOWN, rotary_dim], 1.0);
            let shuffled: Vec<u32> = (0..tokens).map(|token| (token * 3 % KNOWN) as u32).collect();
            let per_token = fixture.indices(&shuffled);
            for (positions, sign) in [(Positions::Sequences(5), 1.0), (Positions::PerToken(per_token.view()), -1.0)] {
                let x = fixture.random([tokens, cols], 1.0);
                let turn = if sign > 0.0 { rope } else { rope_backward };
                turn(fixture.device.stream(), x.view(), head_dim, table.view(), positions).unwrap();
                let turned = |i: usize| {
                    let place = i % head_dim;
                    if place >= rotary_dim {
                        return x.values[i];
                    }
                    let position = if sign > 0.0 { i / cols % 5 } else { shuffled[i / cols] as usize };
                    let [cos, sin] =
                        [0, half].map(|offset| table.values[position * rotary_dim + offset + place % half]);
                    let partner = if place < half { -x.values[i + half] } else { x.values[i - half] };
                    x.values[i] * cos + partner * sin * sign
                };
                fixture.expect(&x, &(0..tokens * cols).map(turned).collect::<Vec<_>>(), 0.3);
            }
        }
    });
}

fn a_position_beyond_the_table_does_not_pass_for_a_number(device: &Device) {
    let [x, table] = [(); 2].map(|()| device.tensor(&[1.0f32, 0.0], 1, 2).unwrap());
    assert!(rope(device.stream(), x.view(), 2, table.view(), Positions::Sequences(2)).is_err());
    let position = device.tensor(&[1u32], 1, 1).unwrap();
    rope(device.stream(), x.view(), 2, table.view(), Positions::PerToken(position.view())).unwrap();
    match device.stream().read::<f32>(x.view()) {
        Ok(values) => assert!(device.is_cuda() && values.iter().all(|value| value.is_nan())),
        Err(error) => assert_eq!(error.to_string(), "rope: position 1 of token 0 is not below 1"),
    }
}

fn an_fp8_scale_fits_the_elements_that_do_not_turn(device: &Device) {
    let mut head = [1.0f32; 30];
    head[29] = 1000.0;
    let x = device.tensor(&head, 1, 30).unwrap();
    let table = device.tensor(&[1.0f32, 0.0], 1, 2).unwrap();
    let scale = device.zeros(DType::F32, 1, 1).unwrap();
    let fitting = x.view().fitting(scale.view()).unwrap();
    rope_backward(device.stream(), fitting, 30, table.view(), Positions::Sequences(1)).unwrap();
    assert_eq!(device.stream().read::<f32>(scale.view()).unwrap(), [4.0]);
}

on_both_devices!(
    an_fp8_scale_fits_the_elements_that_do_not_turn,
    pairs_turn_by_their_position_and_back,
    a_position_beyond_the_table_does_not_pass_for_a_number
);
