//! Which elements dropout keeps. mask.cuh is the same for the GPU, and explains the hash.

use bytemuck::{Pod, Zeroable};

const GOLDEN_32: u32 = 0x9e37_79b9;
const GOLDEN_64: u64 = 0x9e37_79b9_7f4a_7c15;

/// What all rows of one call share. Mirrors `DropoutParams` in mask.cuh.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(in crate::ops) struct DropoutParams {
    /// Already mixed.
    site: u64,
    /// Elements whose hash lies below this are dropped.
    threshold: u32,
    /// `1 / (1 - p)`, or zero if nothing is kept.
    scale: f32,
    /// Added to every column. It has 64 bits only so that the struct has no padding.
    first_column: u64,
}

/// One row's choice from the family of hashes.
#[derive(Clone, Copy)]
pub(in crate::ops) struct RowSeed {
    pub multiplier: u32,
    pub offset: u32,
}

impl DropoutParams {
    pub fn new(probability: f32, site: u64, first_column: u32) -> Self {
        let probability = f64::from(probability);
        Self {
            site: mix(site),
            threshold: (probability * 2f64.powi(32)) as u32,
            scale: if probability < 1.0 { (1.0 - probability).recip() as f32 } else { 0.0 },
            first_column: first_column.into(),
        }
    }

    /// `keys` holds two words for each row.
    pub fn row_seed(self, keys: &[u32], row: usize) -> RowSeed {
        let key = u64::from(keys[2 * row]) | u64::from(keys[2 * row + 1]) << 32;
        let bits = mix(key ^ self.site);
        RowSeed { multiplier: bits as u32, offset: (bits >> 32) as u32 }
    }

    /// What an element is multiplied by.
    #[inline(always)]
    pub fn factor(self, seed: RowSeed, column: u32) -> f32 {
        let scrambled = column.wrapping_add(self.first_column as u32).wrapping_mul(0x2c1b_3c6d) ^ 0x5555_5555;
        let hash = scrambled.wrapping_mul(seed.multiplier).wrapping_add(seed.offset);
        if hash >= self.threshold { self.scale } else { 0.0 }
    }
}

/// The column of an attention probability in its query's row. Heads lie far apart on the circle of 2³² columns.
#[inline(always)]
pub(in crate::ops) fn attention_column(head: u32, query: u32, key: u32) -> u32 {
    head.wrapping_mul(GOLDEN_32).wrapping_add(query).wrapping_sub(key)
}

/// One step of SplitMix64.
fn mix(state: u64) -> u64 {
    let bits = state.wrapping_add(GOLDEN_64);
    let bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}
