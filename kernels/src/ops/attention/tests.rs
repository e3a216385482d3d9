use super::{Attention, AttentionInternals};
use crate::ops::Dropout;
use crate::ops::dropout::{DropoutParams, attention_column};
use crate::ops::testing::scale_for;
use crate::tensor::ViewInternals;
use crate::test_support::on_both_devices;
use crate::{DType, Device, Tensor, View, bf16, f16};

/// Fills the columns around the matrices, which must stay as they are.
const GUARD: f32 = 7.0;

const SITE: u64 = 3;

/// A problem whose matrices are column ranges, `margin` columns in from either side of wider ones.
#[derive(Clone, Copy, Debug)]
struct Case {
    dtype: DType,
    batch: usize,
    seq: usize,
    heads: usize,
    kv_heads: usize,
    head_dim: usize,
    causal: bool,
    window: Option<usize>,
    /// The mean length of packed samples.
    sample_len: Option<u64>,
    /// Tokens see this many positions past the end of their sample, so that a mask is not symmetric.
    lookahead: u32,
    dropout: Option<f32>,
    margin: usize,
    /// The largest element of q.
    amplitude: f32,
    /// Keys from this position on are multiplied by 16.
    loud_from: usize,
    portable: bool,
    one_pass: bool,
}

/// `out`, `lse`, `dq`, `dk` and `dv`.
type Results<T> = [Vec<T>; 5];

/// An exact result, and the sum of its terms' squares, from which its rounding error follows.
#[derive(Clone, Copy, Default)]
struct Sum {
    value: f64,
    squares: f64,
}

fn case(dtype: DType, [batch, seq, heads, kv_heads, head_dim]: [usize; 5]) -> Case {
    Case {
        dtype,
        batch,
        seq,
        heads,
        kv_heads,
        head_dim,
        causal: true,
        window: None,
        sample_len: None,
        lookahead: 0,
        dropout: None,
        margin: 8,
        amplitude: 4.0,
        loud_from: seq,
        portable: false,
        one_pass: false,
    }
}

fn random(seed: u64) -> impl Iterator<Item = u64> {
    (0u64..).map(move |index| xxhash_rust::xxh3::xxh3_64_with_seed(&index.to_le_bytes(), seed))
}

fn upload(device: &Device, dtype: DType, values: &[f32], rows: usize) -> Tensor {
    let cols = values.len() / rows;
    let each = values.iter().copied();
    match dtype {
        DType::BF16 => device.tensor(&each.map(bf16::from_f32).collect::<Vec<_>>(), rows, cols).unwrap(),
        DType::F16 => device.tensor(&each.map(f16::from_f32).collect::<Vec<_>>(), rows, cols).unwrap(),
        _ => device.tensor(values, rows, cols).unwrap(),
    }
}

fn download(device: &Device, view: View) -> Vec<f32> {
    match view.dtype() {
        DType::BF16 => device.stream().read(view).unwrap().into_iter().map(bf16::to_f32).collect(),
        DType::F16 => device.stream().read(view).unwrap().into_iter().map(f16::to_f32).collect(),
        _ => device.stream().read(view).unwrap(),
    }
}

impl Case {
    fn widths(&self) -> [usize; 3] {
        [self.heads, self.kv_heads, self.kv_heads].map(|heads| heads * self.head_dim)
    }

    /// q, k, v and the gradient of the output.
    fn inputs(&self) -> [Vec<f32>; 4] {
        let [q, k, v] = self.widths();
        [(0, q, self.amplitude), (1, k, 1.0), (2, v, 1.0), (3, q, 1.0)].map(|(seed, width, amplitude)| {
            let value = |bits: u64| self.dtype.round(amplitude * ((bits >> 40) as f32 / (1 << 23) as f32 - 1.0));
            let gain = |index: usize| if seed == 1 && index / width % self.seq >= self.loud_from { 16.0 } else { 1.0 };
            (0..self.batch * self.seq * width)
                .zip(random(seed))
                .map(|(index, bits)| gain(index) * value(bits))
                .collect()
        })
    }

    fn starts(&self) -> Option<Vec<u32>> {
        let sample_len = self.sample_len?;
        let mut start = 0;
        let starts = (0..self.batch * self.seq).zip(random(4)).map(|(token, bits)| {
            if token % self.seq == 0 || bits % sample_len == 0 {
                start = (token % self.seq) as u32;
            }
            start
        });
        Some(starts.collect())
    }

    fn ends(&self) -> Option<Vec<u32>> {
        let starts = self.starts()?;
        let ends = starts.chunks(self.seq).flat_map(|starts| {
            let end = |start: &u32| starts.partition_point(|other| other <= start) as u32;
            starts.iter().map(move |start| (end(start) + self.lookahead).min(self.seq as u32))
        });
        Some(ends.collect())
    }

    fn dropout_keys(&self) -> Vec<u32> {
        random(5).take(2 * self.batch * self.seq).map(|bits| bits as u32).collect()
    }

    /// The matrices side by side, between guards.
    fn merge(&self, device: &Device, matrices: &[&[f32]]) -> Tensor {
        let rows = self.batch * self.seq;
        let margin = vec![GUARD; self.margin];
        let mut values = Vec::new();
        for row in 0..rows {
            values.extend(&margin);
            matrices
                .iter()
                .for_each(|matrix| values.extend(&matrix[row * matrix.len() / rows..][..matrix.len() / rows]));
            values.extend(&margin);
        }
        upload(device, self.dtype, &values, rows)
    }

    fn split<'a, const N: usize>(&self, merged: &'a Tensor) -> [View<'a>; N] {
        let widths = self.widths();
        let mut end = self.margin;
        std::array::from_fn(|index| {
            end += widths[index];
            merged.view().slice_cols(end - widths[index]..end).unwrap()
        })
    }

    fn run(&self, device: &Device) -> Results<f32> {
        let starts = self.starts().map(|starts| device.tensor(&starts, self.batch, self.seq).unwrap());
        let ends = self.ends().map(|ends| device.tensor(&ends, self.batch, self.seq).unwrap());
        let keys = device.tensor(&self.dropout_keys(), self.batch * self.seq, 2).unwrap();
        let fixed: Attention<'static> = Attention::new(self.batch, self.seq, self.heads, self.kv_heads, self.head_dim)
            .portable(self.portable)
            .one_pass(self.one_pass)
            .causal(self.causal)
            .window(self.window);
        let attention = fixed
            .starts(starts.as_ref().map(Tensor::view))
            .ends(ends.as_ref().map(Tensor::view))
            .dropout(self.dropout.map(|probability| Dropout::new(probability, keys.view(), SITE)));
        let [q, k, v, d_out] = self.inputs();
        let qkv = self.merge(device, &[&q, &k, &v]);
        let d_out = self.merge(device, &[&d_out]);
        // Outputs start as NaN, which shows any element that is read or left out.
        let [nan_q, nan_k] = [q.len(), k.len()].map(|len| vec![f32::NAN; len]);
        let outs = self.merge(device, &[&nan_q]);
        let gradients = self.merge(device, &[&nan_q, &nan_k, &nan_k]);
        let [lse, workspace] =
            [fixed.lse_len(), fixed.workspace_len() + 1].map(|len| upload(device, DType::F32, &vec![f32::NAN; len], 1));
        let lse = lse.view();
        let workspace = workspace.view().slice(1..attention.workspace_len() + 1).unwrap();
        let [q, k, v] = self.split(&qkv);
        let [dq, dk, dv] = self.split(&gradients);
        let [out] = self.split(&outs);
        let [d_out] = self.split(&d_out);
        let scales = [(); 4].map(|()| device.zeros(DType::F32, 1, 1).unwrap());
        let written = [out, dq, dk, dv];
        let [out, dq, dk, dv] = std::array::from_fn(|i| written[i].fitting(scales[i].view()).unwrap());

        attention.forward(device.stream(), q, k, v, out, lse).unwrap();
        attention.backward(device.stream(), q, k, v, out, lse, d_out, dq, dk, dv, workspace).unwrap();
        for merged in [outs.view(), gradients.view()] {
            for row in download(device, merged).chunks(merged.cols()) {
                let mut margins = row[..self.margin].iter().chain(&row[row.len() - self.margin..]);
                assert!(margins.all(|&value| value == GUARD), "{self:?} wrote beside its outputs");
            }
        }
        for (view, scale) in written.into_iter().zip(&scales) {
            let values: Vec<f64> = download(device, view).into_iter().map(f64::from).collect();
            assert_eq!(download(device, scale.view()), [scale_for(&values) as f32], "{self:?}: an FP8 scale");
        }
        [out, lse, dq, dk, dv].map(|view| download(device, view))
    }

    /// The textbook's formulas in f64.
    fn reference(&self) -> Results<Sum> {
        let Self { batch, seq, heads, kv_heads, head_dim, .. } = *self;
        let [q, k, v, d_out] = self.inputs().map(|values| values.into_iter().map(f64::from).collect::<Vec<_>>());
        let mut results =
            [q.len(), batch * heads * seq, q.len(), k.len(), v.len()].map(|len| vec![Sum::default(); len]);
        let [out, lse, dq, dk, dv] = &mut results;
        let starts = self.starts();
        let ends = self.ends();
        let dropout_keys = self.dropout_keys();
        let probability = self.dropout.unwrap_or(0.0);
        let dropout = DropoutParams::new(probability, SITE, 0);
        let gain = 1.0 / (1.0 - f64::from(probability));
        let scale = (head_dim as f64).powf(-0.5);
        let dot = |a: &[f64], b: &[f64]| a[..head_dim].iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
        let add = |sums: &mut [Sum], weight: f64, weight_size: f64, row: &[f64]| {
            for (sum, element) in sums.iter_mut().zip(&row[..head_dim]) {
                sum.value += weight * element;
                sum.squares += (weight_size * element).powi(2);
            }
        };
        for (index, lse) in lse.iter_mut().enumerate() {
            let sequence = index / seq / heads;
            let head = index / seq % heads;
            let query = index % seq;
            let start = starts.as_ref().map_or(0, |starts| starts[sequence * seq + query] as usize);
            let end = ends.as_ref().map_or(seq, |ends| ends[sequence * seq + query] as usize);
            let end = if self.causal { query + 1 } else { end };
            let keys = (start..end).filter(|&key| self.window.is_none_or(|window| query.abs_diff(key) < window));
            let seed = dropout.row_seed(&dropout_keys, sequence * seq + query);
            let kept = |key: usize| dropout.factor(seed, attention_column(head as u32, query as u32, key as u32)) > 0.0;
            let factors: Vec<_> = keys.clone().map(|key| if kept(key) { gain } else { 0.0 }).collect();
            let keys: Vec<_> =
                keys.map(|key| ((sequence * seq + key) * kv_heads + head * kv_heads / heads) * head_dim).collect();
            let row = ((sequence * seq + query) * heads + head) * head_dim;
            let scores: Vec<_> = keys.iter().map(|&key| scale * dot(&q[row..], &k[key..])).collect();
            *lse = Sum { value: scores.iter().map(|score| score.exp()).sum::<f64>().ln(), squares: 1.0 };
            let p: Vec<_> = scores.iter().map(|score| (score - lse.value).exp()).collect();
            let dp: Vec<_> =
                keys.iter().zip(&factors).map(|(&key, factor)| factor * dot(&d_out[row..], &v[key..])).collect();
            let mean = p.iter().zip(&dp).map(|(p, dp)| p * dp).sum::<f64>();
            for (((&key, p), dp), factor) in keys.iter().zip(p).zip(dp).zip(factors) {
                // The difference can cancel, but its error stays that of a scaled product of two heads: about 1 / 3.
                let ds = scale * p * (dp - mean);
                let ds_size = p * (scale * (dp - mean).abs() + 1.0 / 3.0);
                add(&mut out[row..], factor * p, factor * p, &v[key..]);
                add(&mut dv[key..], factor * p, factor * p, &d_out[row..]);
                add(&mut dq[row..], ds, ds_size, &k[key..]);
                add(&mut dk[key..], ds, ds_size, &q[row..]);
            }
        }
        results
    }

    fn check(&self, device: &Device) {
        let reference = self.reference();
        if device.is_cuda() {
            Self { portable: true, ..*self }.compare(device, &reference);
            Self { one_pass: true, ..*self }.compare(device, &reference);
        }
        self.compare(device, &reference);
    }

    /// Allows each element one rounding of its own, and independent roundings of its terms.
    fn compare(&self, device: &Device, reference: &Results<Sum>) {
        // In fp32, a score's own rounding grows by `exp` to some tens of units in the last place.
        let fp32 = (2f64.powi(-19), 0.0);
        let units = match self.dtype {
            DType::BF16 => (2f64.powi(-8), 0.0),
            // Small weights are subnormal, in steps of 2⁻²⁴.
            DType::F16 => (2f64.powi(-11), 2f64.powi(-20)),
            _ => fp32,
        };
        let names = ["out", "lse", "dq", "dk", "dv"];
        for ((name, actual), expected) in names.into_iter().zip(self.run(device)).zip(reference) {
            let (unit, floor) = if name == "lse" { fp32 } else { units };
            for (index, (actual, Sum { value, squares })) in actual.into_iter().zip(expected).enumerate() {
                let allowed = unit * (value.abs() + 4.0 * squares.sqrt()) + floor;
                let close = (f64::from(actual) - value).abs() <= allowed;
                assert!(close, "{self:?}: {name}[{index}] is {actual}, not within {allowed} of {value}");
            }
        }
    }
}

const FLOATS: [DType; 3] = [DType::F32, DType::BF16, DType::F16];

fn odd_shapes_match_the_reference(device: &Device) {
    for dtype in FLOATS {
        for shape in [[2, 1, 2, 1, 16], [3, 37, 3, 3, 16], [2, 131, 6, 2, 40], [1, 200, 2, 1, 96], [1, 77, 2, 2, 256]] {
            case(dtype, shape).check(device);
        }
    }
    case(DType::BF16, [1, 70, 2, 1, 208]).check(device);
}

fn common_head_sizes_match_the_reference_at_tile_edges(device: &Device) {
    for head_dim in [64, 128] {
        for [batch, seq, heads, kv_heads] in
            [[2, 1, 1, 1], [2, 64, 3, 1], [1, 129, 4, 1], [2, 256, 2, 2], [1, 449, 5, 1]]
        {
            case(DType::BF16, [batch, seq, heads, kv_heads, head_dim]).check(device);
        }
        case(DType::F16, [2, 191, 4, 2, head_dim]).check(device);
        case(DType::F32, [1, 191, 4, 2, head_dim]).check(device);
    }
}

/// Hopper's kernels have one shape for heads of up to 64, 128 and 256, and fill a head up with zeros.
fn other_head_sizes_match_the_reference(device: &Device) {
    // A CPU has no such shapes.
    let head_dims: &[usize] = if device.is_cuda() { &[8, 40, 72, 80, 96, 112, 136, 192, 256] } else { &[72] };
    for &head_dim in head_dims {
        let case = case(DType::BF16, [2, 333, 4, 2, head_dim]);
        case.check(device);
        if matches!(head_dim, 80 | 256) {
            Case { window: Some(40), sample_len: Some(60), ..case }.check(device);
            Case { batch: 70, seq: 33, ..case }.check(device);
            Case { causal: false, dropout: Some(0.25), sample_len: Some(150), ..case }.check(device);
        }
    }
}

fn unaligned_views_match_the_reference(device: &Device) {
    for dtype in [DType::F32, DType::BF16] {
        Case { margin: 1, ..case(dtype, [2, 70, 2, 1, 64]) }.check(device);
        Case { margin: 0, ..case(dtype, [2, 70, 3, 1, 19]) }.check(device);
    }
}

fn windows_and_packed_samples_hide_earlier_tokens(device: &Device) {
    for (dtype, head_dim) in [(DType::F32, 16), (DType::BF16, 16), (DType::BF16, 64), (DType::BF16, 128)] {
        let masks = [
            (Some(1), None),
            (Some(130), None),
            (Some(999), None),
            (None, Some(5)),
            (None, Some(200)),
            (Some(40), Some(60)),
        ];
        for (window, sample_len) in masks {
            Case { window, sample_len, ..case(dtype, [2, 400, 2, 1, head_dim]) }.check(device);
        }
    }
}

/// One case for each kind of kernel, with lengths that end inside a tile.
fn kernel_cases() -> [Case; 5] {
    [
        case(DType::F32, [2, 203, 2, 1, 16]),
        Case { margin: 1, ..case(DType::F16, [2, 203, 3, 3, 24]) },
        case(DType::BF16, [2, 333, 4, 2, 64]),
        case(DType::BF16, [2, 333, 3, 1, 128]),
        case(DType::F16, [1, 257, 2, 2, 64]),
    ]
}

fn check_every_mask(device: &Device, causal: bool, dropout: Option<f32>) {
    let masks =
        [(None, None), (Some(1), None), (Some(130), None), (None, Some(5)), (None, Some(150)), (Some(40), Some(60))];
    for case in kernel_cases() {
        for (window, sample_len) in masks {
            Case { causal, dropout, window, sample_len, ..case }.check(device);
        }
        for seq in [1, 128] {
            Case { causal, dropout, seq, ..case }.check(device);
        }
    }
}

fn non_causal_matches_the_reference(device: &Device) {
    check_every_mask(device, false, None);
}

fn causal_dropout_matches_the_reference(device: &Device) {
    check_every_mask(device, true, Some(0.1));
}

fn non_causal_dropout_matches_the_reference(device: &Device) {
    check_every_mask(device, false, Some(0.25));
}

fn ends_need_not_mirror_starts(device: &Device) {
    for case in kernel_cases() {
        Case { causal: false, sample_len: Some(50), lookahead: 70, ..case }.check(device);
    }
}

fn dropout_of_zero_changes_no_bit_and_of_one_leaves_zeros(device: &Device) {
    for case in kernel_cases() {
        assert!(bits(Case { dropout: Some(0.0), ..case }.run(device)) == bits(case.run(device)), "{case:?}");
        let [out, _, dq, dk, dv] = Case { dropout: Some(1.0), ..case }.run(device);
        assert!([out, dq, dk, dv].iter().flatten().all(|&value| value == 0.0), "{case:?}");
    }
}

const SAMPLE: usize = 64;
const MASK_HEADS: usize = 8;

/// Which probabilities a dropout of one half keeps, as `[query, head, key]`, for a sample behind `offset` other tokens.
/// Equal scores and the rows of an identity matrix as values make the output show them. The keys merely count.
fn kept(device: &Device, offset: usize, site: u64) -> Vec<bool> {
    let seq = offset + SAMPLE;
    let upload_each = |value: &dyn Fn(usize) -> usize, cols: usize| {
        device.tensor(&(0..seq * cols).map(|index| value(index) as u32).collect::<Vec<_>>(), seq, cols).unwrap()
    };
    let starts = upload_each(&|token| if token < offset { 0 } else { offset }, 1);
    let ends = upload_each(&|token| if token < offset { offset } else { seq }, 1);
    let keys = upload_each(&|index| (index / 2).saturating_sub(offset) * (index % 2), 2);
    let identity: Vec<_> = (0..seq * SAMPLE).map(|i| f32::from(i / SAMPLE == offset + i % SAMPLE)).collect();
    let identity = upload(device, DType::BF16, &identity, seq);
    let [q, out] = [(); 2].map(|()| device.zeros(DType::BF16, seq, MASK_HEADS * SAMPLE).unwrap());
    let lse = device.zeros(DType::F32, MASK_HEADS, seq).unwrap();
    Attention::new(1, seq, MASK_HEADS, 1, SAMPLE)
        .causal(false)
        .starts(Some(starts.view()))
        .ends(Some(ends.view()))
        .dropout(Some(Dropout::new(0.5, keys.view(), site)))
        .forward(device.stream(), q.view(), identity.view(), identity.view(), out.view(), lse.view())
        .unwrap();
    let sample = out.view().slice_rows(offset..seq).unwrap();
    download(device, sample).into_iter().map(|value| value > 0.0).collect()
}

fn a_sample_has_the_same_dropout_wherever_it_is_packed(device: &Device) {
    let alone = kept(&Device::cpu_with_threads(1), 0, SITE);
    assert!(alone.contains(&true) && alone.contains(&false));
    for offset in [0, 1, 101] {
        assert!(kept(device, offset, SITE) == alone, "behind {offset} tokens");
    }
}

#[test]
fn heads_queries_keys_and_sites_drop_independently() {
    let device = Device::cpu_with_threads(1);
    let assert_independent = |a: &[bool], b: &[bool], what: &str| {
        let agreement: f64 = a.iter().zip(b).map(|(a, b)| if a == b { 1.0 } else { -1.0 }).sum();
        let sigmas = agreement / (a.len().min(b.len()) as f64).sqrt();
        assert!(sigmas.abs() < 5.0, "{what} correlate by {sigmas} σ");
    };
    let mask = kept(&device, 0, 0);
    assert_independent(&mask, &kept(&device, 0, 1), "sites");
    assert_independent(&mask, &vec![true; mask.len()], "the mask and a constant");
    // This reaches every other key and head of a query, and the next query's diagonal.
    for shift in 1..=(MASK_HEADS + 1) * SAMPLE {
        assert_independent(&mask, &mask[shift..], &format!("elements {shift} apart"));
    }
}

/// More work items than a GPU has multiprocessors, so that persistent blocks take several of each kind.
fn many_short_sequences_match_the_reference(device: &Device) {
    for head_dim in [64, 128] {
        let case = Case { sample_len: Some(30), ..case(DType::BF16, [40, 140, 4, 4, head_dim]) };
        case.check(device);
        Case { causal: false, dropout: Some(0.1), ..case }.check(device);
    }
}

/// Scores in the hundreds overflow `exp` unless the maximum is taken out first.
fn huge_scores_do_not_overflow(device: &Device) {
    for (dtype, head_dim) in [(DType::F32, 64), (DType::BF16, 16), (DType::BF16, 64), (DType::F16, 128)] {
        let case = Case { amplitude: 300.0, ..case(dtype, [1, 300, 2, 1, head_dim]) };
        let actual = case.run(device);
        let [out, lse, ..] = case.reference();
        assert!(lse.iter().any(|lse| lse.value > 200.0) && actual.iter().flatten().all(|value| value.is_finite()));
        assert!(actual[0].iter().zip(out).all(|(&actual, expected)| (f64::from(actual) - expected.value).abs() < 0.01));
    }
}

fn bits(results: Results<f32>) -> Vec<u32> {
    results.into_iter().flatten().map(f32::to_bits).collect()
}

fn repeated_runs_give_the_same_bits(device: &Device) {
    for head_dim in [16, 64, 128] {
        let case = case(DType::BF16, [3, 700, 6, 2, head_dim]);
        for case in [case, Case { causal: false, dropout: Some(0.1), ..case }] {
            assert!(bits(case.run(device)) == bits(case.run(device)), "{case:?}");
        }
    }
}

fn later_tokens_change_no_bit_of_earlier_ones(device: &Device) {
    for head_dim in [16, 64, 128] {
        let quiet = Case { amplitude: 12.0, ..case(DType::BF16, [1, 400, 2, 1, head_dim]) };
        let [before, ..] = quiet.run(device);
        let [after, ..] = Case { loud_from: 333, ..quiet }.run(device);
        let earlier = 333 * 2 * head_dim;
        assert!(before[..earlier] == after[..earlier] && before[earlier..] != after[earlier..], "{quiet:?}");
    }
}

on_both_devices!(
    later_tokens_change_no_bit_of_earlier_ones,
    odd_shapes_match_the_reference,
    common_head_sizes_match_the_reference_at_tile_edges,
    other_head_sizes_match_the_reference,
    unaligned_views_match_the_reference,
    windows_and_packed_samples_hide_earlier_tokens,
    non_causal_matches_the_reference,
    causal_dropout_matches_the_reference,
    non_causal_dropout_matches_the_reference,
    ends_need_not_mirror_starts,
    dropout_of_zero_changes_no_bit_and_of_one_leaves_zeros,
    a_sample_has_the_same_dropout_wherever_it_is_packed,
    many_short_sequences_match_the_reference,
    huge_scores_do_not_overflow,
    repeated_runs_give_the_same_bits,
);

#[test]
fn the_thread_count_changes_no_bit() {
    let case = case(DType::F32, [1, 333, 6, 2, 24]);
    let [one, two, seven] = [1, 2, 7].map(|threads| bits(case.run(&Device::cpu_with_threads(threads))));
    assert!(one == two && one == seven);
}

#[test]
fn bad_arguments_are_refused_by_name() {
    let device = Device::cpu_with_threads(1);
    let zeros = |dtype, rows, cols| device.zeros(dtype, rows, cols).unwrap();
    let x = zeros(DType::F32, 4, 32);
    let y = zeros(DType::F32, 4, 32);
    let lse = zeros(DType::F32, 2, 4);
    let half = zeros(DType::F16, 4, 32);
    let x = x.view();
    let y = y.view();
    let lse = lse.view();
    let words = zeros(DType::U32, 1, 4);
    let words = Some(words.view());
    let y_as_keys = y.reinterpret(DType::U32).unwrap().reshape(64, 2).unwrap().slice_rows(0..4).unwrap();
    let good = Attention::new(1, 4, 2, 2, 16);
    let refusal =
        |attention: Attention, out| attention.forward(device.stream(), x, x, x, out, lse).unwrap_err().to_string();
    for (attention, out, cause) in [
        (Attention::new(1, 4, 2, 2, 257), y, "head size is 257"),
        (Attention::new(1, 4, 2, 0, 16), y, "0 key and value heads"),
        (Attention::new(1, 4, 3, 2, 16), y, "3 query heads"),
        (Attention::new(usize::MAX, 4, 2, 2, 16), y, "smaller micro-batch"),
        (Attention::new(1, 4, 2, 1, 16), y, "k is fp32[4, 32], but must be fp32[4, 16]"),
        (Attention::new(1, 4, 1, 1, 32), y, "lse is"),
        (good.window(Some(0)), y, "window"),
        (good.starts(Some(lse)), y, "starts is"),
        (good.causal(false).starts(words), y, "both starts and ends"),
        (good.causal(false).ends(words), y, "both starts and ends"),
        (good.causal(false).starts(words).ends(Some(lse)), y, "ends is"),
        (good.dropout(Some(Dropout::new(-1.0, lse, 0))), y, "probability is -1"),
        (good.dropout(Some(Dropout::new(0.1, lse, 0))), y, "keys are"),
        (good.dropout(Some(Dropout::new(0.1, y_as_keys, 0))), y, "overlaps"),
        (good, half.view(), "out is fp16"),
        (good, x, "overlaps"),
        (good, y.read_only(), "read-only"),
    ] {
        assert!(refusal(attention, out).contains(cause), "{}", refusal(attention, out));
    }
    let small_workspace = good.backward(device.stream(), x, x, x, x, lse, x, y, y, y, lse);
    assert!(small_workspace.unwrap_err().to_string().contains("workspace"));

    let falling = device.tensor(&[0u32, 1, 0, 3], 1, 4).unwrap();
    good.starts(Some(falling.view())).forward(device.stream(), x, x, x, y, lse).unwrap();
    assert!(device.stream().synchronize().unwrap_err().to_string().contains("token 2 of sequence 0"));
}

#[test]
fn a_cpu_refuses_bad_ends_unless_attention_is_causal() {
    for (ends, cause) in
        [([1u32, 1, 4, 4], "token 1"), ([3, 3, 4, 3], "token 3"), ([4, 2, 4, 4], "token 1"), ([5; 4], "token 0")]
    {
        let device = Device::cpu_with_threads(1);
        let tensors = [16, 16, 1].map(|cols| device.zeros(DType::F32, 4, cols).unwrap());
        let [x, y, lse] = tensors.each_ref().map(Tensor::view);
        let starts = device.zeros(DType::U32, 1, 4).unwrap();
        let ends = device.tensor(&ends, 1, 4).unwrap();
        let attention = Attention::new(1, 4, 1, 1, 16).starts(Some(starts.view())).ends(Some(ends.view()));
        let run = |attention: Attention| {
            attention.forward(device.stream(), x, x, x, y, lse)?;
            device.stream().synchronize()
        };
        run(attention).unwrap();
        let error = run(attention.causal(false)).unwrap_err().to_string();
        assert!(error.contains(&format!("{cause} of sequence 0 has the end")), "{error}");
    }
}
