//! The stand-ins give the values of candle's operations, and the gradients of finite differences.

use candle_core::{DType, IndexOp, Module, Result, Tensor, Var};
use flatshard_adapters::candle::nn;

use crate::support::{assert_close, flat, values};

type Operation<'a> = &'a dyn Fn(&[Tensor]) -> Result<Tensor>;

#[track_caller]
fn check(shapes: &[&[usize]], ours: Operation, reference: Operation) {
    let inputs: Vec<_> = shapes.iter().enumerate().map(|(salt, shape)| values(shape, salt)).collect();
    let output = ours(&inputs).unwrap();
    let expected = reference(&inputs).unwrap();
    assert_eq!((output.shape(), output.is_contiguous()), (expected.shape(), true));
    assert_close(&flat(&output), &flat(&expected), 1e-5, "the values");

    let wide = |tensor: &Tensor| tensor.to_dtype(DType::F64).unwrap();
    let inputs: Vec<_> = inputs.iter().map(|input| Var::from_tensor(&wide(input)).unwrap().into_inner()).collect();
    let loss =
        |inputs: &[Tensor]| (ours(inputs).unwrap() * wide(&values(output.dims(), 9))).unwrap().sum_all().unwrap();
    let grads = loss(&inputs).backward().unwrap();
    for (index, input) in inputs.iter().enumerate() {
        let direction = wide(&values(input.dims(), 11 + index));
        let moved = |by: f64| {
            let mut inputs = inputs.clone();
            inputs[index] = (input + &direction * by).unwrap();
            flat(&loss(&inputs))[0]
        };
        let slope = flat(&(grads.get(input).unwrap() * &direction).unwrap().sum_all().unwrap());
        assert_close(&slope, &[(moved(1e-5) - moved(-1e-5)) / 2e-5], 1e-7, &format!("the gradient of input {index}"));
    }
}

#[test]
fn softmax_and_norms_match_candles() {
    let x: &[usize] = &[2, 3, 5];
    let row: &[usize] = &[5];
    check(&[x], &|t| nn::ops::softmax_last_dim(&t[0]), &|t| candle_nn::ops::softmax_last_dim(&t[0]));
    let rms: Operation = &|t| candle_nn::ops::rms_norm(&t[0], &t[1], 0.01);
    check(&[x, row], &|t| nn::ops::rms_norm(&t[0], &t[1], 0.01), rms);
    check(&[x, row], &|t| nn::RmsNorm::new(t[1].clone(), 0.01).forward(&t[0]), rms);
    let layer: Operation = &|t| candle_nn::ops::layer_norm(&t[0], &t[1], &t[2], 0.01);
    check(&[x, row, row], &|t| nn::ops::layer_norm(&t[0], &t[1], &t[2], 0.01), layer);
    check(&[x, row, row], &|t| nn::LayerNorm::new(t[1].clone(), t[2].clone(), 0.01).forward(&t[0]), layer);
}

#[test]
fn rotary_embeddings_match_candles() {
    use candle_nn::rotary_emb as theirs;
    use nn::rotary_emb as ours;
    for table in [&[5, 3][..], &[2, 4, 3]] {
        let heads_first = [&[2, 3, 4, 6], table, table];
        let heads_last = [&[2, 4, 3, 6], table, table];
        check(&heads_first, &|t| ours::rope(&t[0], &t[1], &t[2]), &|t| theirs::rope(&t[0], &t[1], &t[2]));
        check(&heads_first, &|t| ours::rope_i(&t[0], &t[1], &t[2]), &|t| theirs::rope_i(&t[0], &t[1], &t[2]));
        check(&heads_last, &|t| ours::rope_thd(&t[0], &t[1], &t[2]), &|t| theirs::rope_thd(&t[0], &t[1], &t[2]));
    }
}

#[test]
fn linear_matches_candles_outside_an_engine() {
    let ours = |t: &[Tensor]| nn::Linear::new(t[1].clone(), Some(t[2].clone()));
    let theirs = |t: &[Tensor]| candle_nn::Linear::new(t[1].clone(), Some(t[2].clone()));
    for x in [&[1, 3][..], &[2, 5, 3], &[2, 1, 2, 3]] {
        check(&[x, &[4, 3], &[4]], &|t| ours(t).forward(&t[0]), &|t| theirs(t).forward(&t[0]));
    }
    check(&[&[3, 5], &[4, 3], &[4]], &|t| ours(t).forward(&t[0].t()?), &|t| theirs(t).forward(&t[0].t()?));
}

/// candle's own runs only on Metal, so the reference takes one query at a time.
#[test]
fn attention_matches_its_definition() {
    let shapes: [&[usize]; 4] = [&[2, 4, 3, 5], &[2, 2, 4, 5], &[2, 2, 4, 6], &[2, 4, 3, 4]];
    for (causal, cap) in [(false, 1.0), (true, 1.0), (true, 0.75)] {
        let by_query = |t: &[Tensor]| {
            let mut rows = Vec::new();
            for (batch, head, query) in (0..24).map(|index| (index / 12, index / 3 % 4, index % 3)) {
                let seen = if causal { query + 2 } else { 4 };
                let k = t[1].i((batch, head / 2, ..seen))?;
                let v = t[2].i((batch, head / 2, ..seen))?;
                let scores = (k.broadcast_mul(&t[0].i((batch, head, query))?)?.sum(1)? * 0.5)?;
                let scores = if cap == 1.0 { scores } else { ((scores / cap)?.tanh()? * cap)? };
                let weights = candle_nn::ops::softmax(&(scores + t[3].i((batch, head, query, ..seen))?)?, 0)?;
                rows.push(v.broadcast_mul(&weights.unsqueeze(1)?)?.sum(0)?);
            }
            Tensor::stack(&rows, 0)?.reshape((2, 4, 3, 6))
        };
        check(&shapes, &|t| nn::ops::sdpa(&t[0], &t[1], &t[2], Some(&t[3]), causal, 0.5, cap as f32), &by_query);
    }
}
