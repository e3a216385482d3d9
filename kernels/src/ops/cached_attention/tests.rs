use super::*;
use crate::ops::testing::{Fixture, results};
use crate::test_support::on_both_devices;
use crate::{Device, Tensor};

const LENGTH: usize = 150;
const PROMPT: usize = 70;

fn upload(fixture: &Fixture, spans: &[TokenSpan]) -> Tensor {
    fixture.device.tensor(bytemuck::cast_slice::<_, u32>(spans), spans.len(), TokenSpan::WORDS).unwrap()
}

/// Of one query, with its `lse`. Values go through `map`.
fn attend_in_f64(query: &[f64], keys_and_values: &[[&[f64]; 2]], map: fn(f64) -> f64) -> (Vec<f64>, f64) {
    let scale = (query.len() as f64).sqrt().recip();
    let weight = |key: &[f64]| (query.iter().zip(key).map(|(a, b)| a * b).sum::<f64>() * scale).exp();
    let weights = Vec::from_iter(keys_and_values.iter().map(|[key, _]| weight(key)));
    let sum: f64 = weights.iter().sum();
    let mean = |col: usize| {
        weights.iter().zip(keys_and_values).map(|(weight, [_, value])| weight * map(value[col]) / sum).sum()
    };
    ((0..query.len()).map(mean).collect(), sum.ln())
}

fn a_sample_matches_f64_and_keeps_its_bits_through_the_cache(device: &Device) {
    let checked = results(device, |fixture| {
        let dtype = fixture.dtype;
        let stream = &fixture.device.stream().clone();
        let mut shapes = vec![(4, 2, 24, Some(37)), (3, 1, 64, None), (2, 2, 5, None)];
        if device.is_cuda() {
            shapes.extend([(18, 1, 128, None), (2, 1, 256, Some(64))]);
        }
        for (heads, kv_heads, head_dim, window) in shapes {
            let [q, k, v] = [heads, kv_heads, kv_heads].map(|heads| fixture.random([LENGTH, heads * head_dim], 1.5));
            let mut expected = Vec::new();
            // Tensor cores take the softmax weights rounded to 16 bits, as in every flash attention.
            let mut rounded_terms = Vec::new();
            let mut expected_lse = vec![0.0; heads * LENGTH];
            for (token, head) in (0..LENGTH).flat_map(|token| (0..heads).map(move |head| (token, head))) {
                let first = (token + 1).saturating_sub(window.unwrap_or(LENGTH));
                let of = |key| {
                    [&k, &v].map(|all| &all.values[(key * kv_heads + head * kv_heads / heads) * head_dim..][..head_dim])
                };
                let query = &q.values[(token * heads + head) * head_dim..][..head_dim];
                let seen = Vec::from_iter((first..=token).map(of));
                let (out, lse) = attend_in_f64(query, &seen, |value| value);
                if device.is_cuda() && dtype != DType::F32 {
                    rounded_terms.extend(attend_in_f64(query, &seen, f64::abs).0);
                }
                expected.extend(out);
                expected_lse[head * LENGTH + token] = lse;
            }

            let whole = fixture.blank(dtype, [LENGTH, heads * head_dim]);
            let lse = fixture.blank(DType::F32, [1, heads * LENGTH]);
            let parts = [(0, 100), (100, 50)].map(|(row, tokens)| TokenSpan {
                row,
                tokens,
                position: row,
                ..TokenSpan::default()
            });
            let spans = upload(fixture, &parts);
            let attention = CachedAttention {
                head_dim,
                window,
                softmax_scale: None,
                spans: spans.view(),
                longest_span: 100,
                cache: None,
                lse: Some((lse.view(), LENGTH)),
            };
            attention.forward(stream, q.view(), k.view(), v.view(), whole.view()).unwrap();
            fixture.expect_after_rounding(&whole, &expected, 1.5, |at| rounded_terms.get(at).copied().unwrap_or(0.0));
            fixture.expect(&lse, &expected_lse, 4.0);

            // The prompt in two passes, and then each token in one of its own.
            let cache = fixture.device.zeros(dtype, 200, 2 * kv_heads * head_dim).unwrap();
            let stepwise = fixture.blank(dtype, [LENGTH, heads * head_dim]);
            for rows in [0..33, 33..PROMPT].into_iter().chain((PROMPT..LENGTH).map(|token| token..token + 1)) {
                let position = rows.start as u32;
                let mut span = TokenSpan {
                    tokens: rows.len() as u32,
                    position,
                    cached: position,
                    stores: 1,
                    ..TokenSpan::default()
                };
                match rows.start < PROMPT {
                    true => span.own_start = 125,
                    false => span = TokenSpan { shared_start: 125, shared_tokens: PROMPT as u32, own_start: 3, ..span },
                }
                // Spans without tokens make a GPU take the kernel for many samples, for every other token.
                let empty = if device.is_cuda() && position % 2 == 1 { MANY_BLOCKS } else { 0 };
                let spans = upload(fixture, &[vec![span], vec![TokenSpan::default(); empty]].concat());
                let [q, k, v, out] = [&q, &k, &v, &stepwise].map(|all| all.view().slice_rows(rows.clone()).unwrap());
                let cache = Some(cache.view());
                let step =
                    CachedAttention { spans: spans.view(), longest_span: rows.len(), cache, lse: None, ..attention };
                step.forward(stream, q, k, v, out).unwrap();
            }
            assert!(fixture.read(&stepwise) == fixture.read(&whole), "{dtype}, heads of {head_dim}");
        }
    });
    // On a GPU, only aligned heads go to the tensor cores.
    assert!(device.is_cuda() || checked.iter().all(|[plain, odd]| plain == odd));
}

on_both_devices!(a_sample_matches_f64_and_keeps_its_bits_through_the_cache);

#[test]
fn a_span_outside_the_cache_is_an_error() {
    let fixture = Fixture::new(&Device::cpu(), DType::F32, 0);
    let [x, out, cache] = [4, 4, 8].map(|cols| fixture.device.zeros(DType::F32, 2, cols).unwrap());
    let spans = upload(&fixture, &[TokenSpan { tokens: 2, own_start: 1, stores: 1, ..TokenSpan::default() }]);
    let attention = CachedAttention {
        head_dim: 4,
        window: None,
        softmax_scale: None,
        spans: spans.view(),
        longest_span: 2,
        cache: Some(cache.view()),
        lse: None,
    };
    attention.forward(fixture.device.stream(), x.view(), x.view(), x.view(), out.view()).unwrap();
    assert!(fixture.device.stream().synchronize().unwrap_err().to_string().contains("does not fit"));
}
