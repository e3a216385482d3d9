//! Any cut of any tensor reads back as any other.

use flatshard_checkpoints::disk::Disk;
use flatshard_checkpoints::{Alone, Checkpoint, Contents, DType, Piece, TensorBox, Writer};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;

use crate::support::{CHUNK, Save, cases, fast_tempdir, on_ranks};

/// The tensor's flat indices that lie in a box, by looking at each.
fn members(shape: &[u64], region: &TensorBox) -> Vec<u32> {
    let inside = |mut flat: u64| {
        (0..shape.len()).rev().all(|axis| {
            let index = flat % shape[axis];
            flat /= shape[axis];
            (region.offset[axis]..region.offset[axis] + region.shape[axis]).contains(&index)
        })
    };
    (0..shape.iter().product()).filter(|&flat| inside(flat)).map(|flat| flat as u32).collect()
}

proptest! {
    #![proptest_config(cases(300))]

    #[test]
    fn boxes_cut_into_flat_pieces_read_back_in_any_range(
        shape in vec(0..7u64, 0..5),
        splits in vec(any::<[Index; 3]>(), 0..6),
        cuts in any::<[Index; 3]>(),
        ranks in 1..4usize,
        reads in vec(any::<[Index; 2]>(), 8),
    ) {
        let mut regions = vec![TensorBox::whole(&shape)];
        for [region, axis, at] in splits.iter().filter(|_| !shape.is_empty()) {
            let region = region.index(regions.len());
            let axis = axis.index(shape.len());
            let at = at.index(regions[region].shape[axis] as usize + 1) as u64;
            let mut rest = regions[region].clone();
            (rest.offset[axis], rest.shape[axis]) = (rest.offset[axis] + at, rest.shape[axis] - at);
            regions[region].shape[axis] = at;
            regions.push(rest);
        }
        // Each element holds its own flat index.
        let data: Vec<_> = regions.iter().map(|region| members(&shape, region)).collect();
        let mut pieces = Vec::new();
        for (region, data) in regions.iter().zip(&data) {
            let mut ends: Vec<_> = cuts.iter().map(|cut| cut.index(data.len() + 1)).chain([0, data.len()]).collect();
            ends.sort();
            pieces.extend(ends.windows(2).map(|ends| Piece {
                region: region.clone(),
                ..Piece::flat("t", DType::U32, &shape, ends[0] as u64, bytemuck::cast_slice(&data[ends[0]..ends[1]]))
            }));
        }
        let root = fast_tempdir();
        on_ranks(ranks, |rank| {
            let pieces: Vec<_> = pieces.iter().rev().skip(rank.rank()).step_by(ranks).cloned().collect();
            let mut writer = Writer::open(root.path(), rank, Disk::default()).unwrap().chunk_bytes(CHUNK);
            writer.save(rank, &Contents { pieces: &pieces, ..Contents::default() }).unwrap();
        });

        let checkpoint = Checkpoint::open(root.path()).unwrap();
        prop_assert_eq!(checkpoint.verify(&mut |_| ()), []);
        let total = checkpoint.tensor("t").unwrap().elements() as usize;
        for [a, b] in reads.iter().map(|ends| ends.map(|end| end.index(total + 1))).chain([[0, total]]) {
            let mut out = vec![u32::MAX; a.abs_diff(b)];
            checkpoint.read("t", a.min(b) as u64, bytemuck::cast_slice_mut(&mut out)).unwrap();
            prop_assert_eq!(out, (a.min(b) as u32..a.max(b) as u32).collect::<Vec<_>>());
        }
        prop_assert!(checkpoint.read("t", total as u64, &mut [0; 4]).is_err());
    }
}

#[test]
fn a_read_touches_only_the_chunks_and_shards_that_hold_its_range() {
    let root = fast_tempdir();
    let step = Save::step(1).to(root.path()).path;
    std::fs::remove_file(step.join("rank-00000.safetensors")).unwrap();
    let checkpoint = Checkpoint::open(step).unwrap();
    let mut out = [0.0; 2];
    checkpoint.read_f32("weights/w", 20, &mut out).unwrap();
    assert_eq!((out, checkpoint.bytes_read()), ([1020.0, 1021.0], CHUNK.get() as u64));
}

#[test]
fn large_column_boxes_and_awkward_names_read_back_and_suit_the_safetensors_library() {
    let rows = 1500;
    let cols = 1600;
    let column = |from: u32| (0..rows).flat_map(|row| row * cols + from..row * cols + from + 800).collect::<Vec<u32>>();
    let halves = [column(0), column(800)];
    let mut pieces = vec![Piece::flat("__metadata__", DType::U8, &[3], 0, b"abc")];
    pieces.extend([0, 1].map(|half| Piece {
        region: TensorBox { offset: vec![0, 800 * half as u64], shape: vec![rows.into(), 800] },
        ..Piece::flat("größe \"1\"\n", DType::U32, &[rows.into(), cols.into()], 0, bytemuck::cast_slice(&halves[half]))
    }));
    let root = fast_tempdir();
    let mut writer = Writer::open(root.path(), &Alone, Disk::default()).unwrap();
    let step = writer.save(&Alone, &Contents { pieces: &pieces, ..Contents::default() }).unwrap().path;

    let checkpoint = Checkpoint::open(&step).unwrap().threads(3);
    let mut out = vec![0u32; 2_399_000];
    let mut text = [0; 3];
    checkpoint.read(&pieces[1].name, 999, bytemuck::cast_slice_mut(&mut out)).unwrap();
    checkpoint.read("__metadata__", 0, &mut text).unwrap();
    assert!(out.into_iter().eq(999..2_399_999) && &text == b"abc");
    let file = std::fs::read(step.join("rank-00000.safetensors")).unwrap();
    assert_eq!(safetensors::SafeTensors::deserialize(&file).unwrap().len(), 3);
}
