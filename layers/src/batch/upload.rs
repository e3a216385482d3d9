//! Puts a micro-batch's layout on the device.
//!
//! Note [Dropout is keyed by counters]
//! There is no generator whose state could differ between ranks, or that recomputation would have to wind back. Each
//! row gets a key from the seed, the step, its sample's id and its place in that sample. Whether an element is dropped
//! follows from that key, the dropout's site in the model, and the element's column.

use flatshard_fsdp::MicroBatch;
use flatshard_kernels::ops::TokenSpan;
use flatshard_kernels::{Result, Stream};

use super::layout::Layout;
use crate::context::Context;
use crate::options::ModelOptions;

pub(crate) fn upload_layout(pass: &MicroBatch, cx: Context, layout: &Layout, options: &ModelOptions) -> Result<()> {
    let stream = pass.stream();
    // A rank's own rows may start in the middle of a sequence.
    if cx.extent.has_positions || cx.model_parallel_size() > 1 {
        cx.write(stream, cx.layout.positions, &layout.positions(), 0)?;
    }
    if cx.extent.is_divided {
        let mut starts = Vec::with_capacity(layout.tokens());
        let mut ends = Vec::with_capacity(layout.tokens());
        for span in layout.attention_spans() {
            let start = span.start % layout.seq_length;
            starts.resize(span.end, start as u32);
            ends.resize(span.end, (start + span.len()) as u32);
        }
        stream.write(cx.view(cx.layout.sample_starts)?, &starts)?;
        if let Some(buffer) = cx.layout.sample_ends {
            stream.write(cx.view(buffer)?, &ends)?;
        }
        if let Some(buffer) = cx.layout.attention_mask {
            let mask = Vec::from_iter((0..layout.tokens()).map(|token| u32::from(layout.is_real(token))));
            stream.write(cx.view(buffer)?, &mask)?;
        }
    }
    if let Some([of_tokens, of_samples]) = cx.layout.dropout_keys
        && cx.is_training()
    {
        let (token_keys, sample_keys) = dropout_keys(pass, layout, options);
        cx.write(stream, of_tokens, &halves(&token_keys), 0)?;
        if sample_keys.len() <= of_samples.rows {
            cx.write(stream, of_samples, &halves(&sample_keys), 0)?;
        }
    }
    Ok(())
}

/// Returns their [`Extent::spans`](crate::context::Extent::spans).
pub(crate) fn upload_spans(stream: &Stream, cx: Context, spans: &[TokenSpan]) -> Result<Option<[usize; 2]>> {
    let Some(buffer) = cx.layout.spans else { return Ok(None) };
    stream.write::<u32>(cx.buffers.matrix(buffer, spans.len(), TokenSpan::WORDS)?, bytemuck::cast_slice(spans))?;
    Ok(Some([spans.len(), spans.iter().map(|span| span.tokens as usize).max().unwrap_or(0)]))
}

/// A key for each token, and one for each sample. See Note [Dropout is keyed by counters].
fn dropout_keys(pass: &MicroBatch, layout: &Layout, options: &ModelOptions) -> (Vec<u64>, Vec<u64>) {
    let step_key = mix(mix(0, pass.seed()), pass.step());
    let mut token_keys = Vec::with_capacity(layout.tokens());
    let mut sample_keys = Vec::new();
    for (index, (padded, real)) in layout.padded_samples().into_iter().zip(layout.samples()).enumerate() {
        let id = match layout.sample_ids {
            Some(ids) => ids[index],
            // Where the sample starts among the step's sequences, if the micro-batches before it are full.
            None => {
                let sequence = pass.index() * options.sequences + padded.start / layout.seq_length;
                mix(sequence as u64, (padded.start % layout.seq_length) as u64)
            }
        };
        let sample_key = mix(step_key, id);
        token_keys.extend(padded.map(|token| mix(sample_key, token.wrapping_sub(real.start) as u64)));
        sample_keys.push(sample_key);
    }
    (token_keys, sample_keys)
}

/// SplitMix64's output number `counter`, from a scrambled `key` as its state.
pub fn mix(key: u64, counter: u64) -> u64 {
    let scramble = |z: u64| {
        let z = (z ^ (z >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let z = (z ^ (z >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        z ^ (z >> 31)
    };
    scramble(scramble(key).wrapping_add(counter.wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15)))
}

fn halves(keys: &[u64]) -> Vec<u32> {
    keys.iter().flat_map(|&key| [key as u32, (key >> 32) as u32]).collect()
}
