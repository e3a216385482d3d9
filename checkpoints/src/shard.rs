//! Writing one rank's shard of a checkpoint.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::disk::Disk;
use crate::dtype::DType;
use crate::error::{Result, failure};
use crate::header::{Header, METADATA};
use crate::manifest::{BoxEntry, Manifest, PieceEntry, Shard, TensorEntry, crc32};
use crate::tensor_box::TensorBox;

/// Elements of a tensor that one rank saves: a flat range within a box.
#[derive(Clone, Debug)]
pub struct Piece<'a> {
    /// The tensor's name.
    pub name: String,
    /// The type of its elements.
    pub dtype: DType,
    /// The sides of the whole tensor.
    pub shape: Vec<u64>,
    /// The box that `start` counts in.
    pub region: TensorBox,
    /// The first element, in the box's row-major order.
    pub start: u64,
    /// The elements. A piece without any only says that the tensor exists.
    pub data: &'a [u8],
}

impl<'a> Piece<'a> {
    /// Elements of the whole tensor from `start` on.
    pub fn flat(name: impl Into<String>, dtype: DType, shape: &[u64], start: u64, data: &'a [u8]) -> Self {
        Self { name: name.into(), dtype, shape: shape.to_vec(), region: TensorBox::whole(shape), start, data }
    }

    /// Whether it holds fp32 elements of which one is NaN or infinite.
    pub fn has_non_finite(&self) -> bool {
        // Block by block, since a search that can end at any element is not vectorised.
        let has_any =
            |block: &[[u8; 4]]| block.iter().fold(false, |any, bytes| any | !f32::from_le_bytes(*bytes).is_finite());
        self.dtype == DType::F32 && self.data.as_chunks().0.chunks(4096).any(has_any)
    }
}

/// Fills its bytes, which are aligned for any type, with a tensor's elements from the given one on.
pub(crate) type Fill<'a> = Box<dyn Fn(u64, &mut [u8]) -> Result<()> + 'a>;

/// A whole tensor whose elements are made while they are written.
pub(crate) struct StreamedTensor<'a> {
    pub name: String,
    pub dtype: DType,
    pub shape: Vec<u64>,
    pub fill: Fill<'a>,
}

/// What one rank wrote: its part of the manifest.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct RankManifest {
    pub shard: Option<(String, Shard)>,
    tensors: Vec<(String, TensorEntry)>,
}

pub(crate) fn shard_name(rank: usize) -> String {
    format!("rank-{rank:05}.safetensors")
}

pub(crate) fn is_shard_name(name: &str) -> bool {
    name.starts_with("rank-") && name.ends_with(".safetensors")
}

/// Writes and syncs `rank`'s file in `folder`. A rank without elements writes none.
pub(crate) fn write(
    disk: &Disk,
    folder: &Path,
    rank: usize,
    step: u64,
    chunk_bytes: usize,
    pieces: &[Piece<'_>],
) -> Result<RankManifest> {
    let file = shard_name(rank);
    let mut pieces: Vec<&Piece<'_>> = pieces.iter().collect();
    // Wide elements first, so that all are aligned for readers that map the file.
    pieces.sort_by_key(|piece| Reverse(piece.dtype.size()));

    let mut header = Header { metadata: BTreeMap::from([("step".into(), step.to_string())]), ..Header::default() };
    let mut rank_manifest = RankManifest::default();
    let mut data_bytes = 0;
    for (index, piece) in pieces.iter().enumerate() {
        let &&Piece { ref name, dtype, ref shape, ref region, start, data } = piece;
        let count = data.len() as u64 / dtype.size() as u64;
        let is_whole_elements = count * dtype.size() as u64 == data.len() as u64;
        let end = if is_whole_elements { start.checked_add(count) } else { None };
        let end = end.ok_or_else(|| {
            failure(format_args!("{} bytes from element {start} on are no piece of {name} ({dtype})", data.len()))
        })?;
        let mut tensor = TensorEntry { dtype, shape: shape.clone(), boxes: Vec::new() };
        if count > 0 {
            let mut key = name.clone();
            while key == METADATA || header.entries.contains_key(&key) {
                key = format!("{key}#{index}");
            }
            header.push(key.clone(), dtype, vec![count], data.len() as u64, &mut data_bytes);
            let key = (key != *name).then_some(key);
            let pieces = vec![PieceEntry { start, end, shard: file.clone(), key, crc32: String::new() }];
            tensor.boxes.push(BoxEntry { region: region.clone(), pieces });
        }
        rank_manifest.tensors.push((name.clone(), tensor));
    }
    if data_bytes == 0 {
        return Ok(rank_manifest);
    }

    let header = header.encode()?;
    disk.write_stream(&folder.join(&file), |append| {
        append(&header)?;
        for (piece, (_, tensor)) in pieces.iter().zip(&mut rank_manifest.tensors) {
            // Chunk by chunk, so that the write finds each in the processor's cache.
            for chunk in piece.data.chunks(chunk_bytes) {
                tensor.boxes[0].pieces[0].crc32 += &crc32(chunk);
                append(chunk)?;
            }
        }
        Ok(())
    })?;
    rank_manifest.shard = Some((file, describe_shard(&header, data_bytes)));
    Ok(rank_manifest)
}

/// Writes and syncs the only shard of a checkpoint, and holds one block of it at a time.
pub(crate) fn write_streamed(
    disk: &Disk,
    folder: &Path,
    step: u64,
    chunk_bytes: usize,
    tensors: &[StreamedTensor<'_>],
) -> Result<RankManifest> {
    const BLOCK_CHUNKS: usize = 16;
    let file = shard_name(0);
    let mut tensors: Vec<&StreamedTensor<'_>> = tensors.iter().collect();
    tensors.sort_by_key(|tensor| Reverse(tensor.dtype.size()));

    let mut header = Header { metadata: BTreeMap::from([("step".into(), step.to_string())]), ..Header::default() };
    let mut data_bytes = 0;
    for StreamedTensor { name, dtype, shape, .. } in &tensors {
        let count: u64 = shape.iter().product();
        if count > 0 {
            header.push(name.clone(), *dtype, vec![count], count * dtype.size() as u64, &mut data_bytes);
        }
    }
    let header = header.encode()?;

    let mut rank_manifest = RankManifest::default();
    let mut block: Vec<u64> = Vec::new();
    disk.write_stream(&folder.join(&file), |append| {
        append(&header)?;
        for StreamedTensor { name, dtype, shape, fill } in tensors {
            let count: u64 = shape.iter().product();
            let block_elements = BLOCK_CHUNKS * chunk_bytes / dtype.size();
            let mut piece = PieceEntry { start: 0, end: count, shard: file.clone(), key: None, crc32: String::new() };
            for start in (0..count).step_by(block_elements) {
                let length = (count - start).min(block_elements as u64) as usize * dtype.size();
                block.resize(length.div_ceil(8), 0);
                let bytes = &mut bytemuck::cast_slice_mut(&mut block)[..length];
                fill(start, bytes)?;
                piece.crc32.extend(bytes.chunks(chunk_bytes).map(crc32));
                append(bytes)?;
            }
            let whole = (count > 0).then(|| BoxEntry { region: TensorBox::whole(shape), pieces: vec![piece] });
            let entry = TensorEntry { dtype: *dtype, shape: shape.clone(), boxes: Vec::from_iter(whole) };
            rank_manifest.tensors.push((name.clone(), entry));
        }
        Ok(())
    })?;
    rank_manifest.shard = Some((file, describe_shard(&header, data_bytes)));
    Ok(rank_manifest)
}

fn describe_shard(header: &[u8], data_bytes: u64) -> Shard {
    let header_bytes = header.len() as u64;
    Shard { bytes: header_bytes + data_bytes, header_bytes, header_crc32: crc32(header) }
}

impl RankManifest {
    /// Adds this rank's pieces to those of the ranks before it.
    pub fn add_to(self, manifest: &mut Manifest) -> Result<()> {
        manifest.shards.extend(self.shard);
        for (name, TensorEntry { dtype, shape, boxes }) in self.tensors {
            let first = || TensorEntry { dtype, shape: shape.clone(), boxes: Vec::new() };
            let tensor = manifest.tensors.entry(name.clone()).or_insert_with(first);
            if (tensor.dtype, &tensor.shape) != (dtype, &shape) {
                let first_dtype = tensor.dtype;
                let first_shape = &tensor.shape;
                return Err(failure(format_args!(
                    "{name} is saved both as {first_dtype} {first_shape:?} and as {dtype} {shape:?}"
                )));
            }
            for BoxEntry { region, pieces } in boxes {
                let at = tensor.boxes.binary_search_by(|entry| entry.region.cmp(&region)).unwrap_or_else(|at| {
                    tensor.boxes.insert(at, BoxEntry { region, pieces: Vec::new() });
                    at
                });
                let known = &mut tensor.boxes[at].pieces;
                for piece in pieces {
                    known.insert(known.partition_point(|other| other.start < piece.start), piece);
                }
            }
        }
        Ok(())
    }
}
