//! `manifest.json`: what a checkpoint holds and where, and the rules that it must meet.

use std::collections::{BTreeMap, BTreeSet};
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::Path;

use serde::{Deserialize, Serialize};

use crate::dtype::{DType, elements};
use crate::error::{IoContext, Result, damaged, failure};
use crate::lineage::{Lineage, Start};
use crate::open::open_plain;
use crate::tensor_box::TensorBox;

/// The version of the format that is written, and the newest that is read.
pub const VERSION: u64 = 1;
pub(crate) const MANIFEST: &str = "manifest.json";
const FORMAT: &str = "flatshard-checkpoint";

const MAX_MANIFEST_BYTES: u64 = 1 << 30;
const MAX_FIRST_LINE_BYTES: u64 = 1024;
const MAX_CHUNK_BYTES: u64 = 16 << 20;
const MAX_AXES: usize = 32;
/// Boxes are compared in pairs.
const MAX_BOXES: usize = 4096;
const MAX_FILE_NAME_BYTES: usize = 200;

/// The fields on the first line, which keeps this form in every version.
#[derive(Serialize, Deserialize)]
struct FirstLine {
    format: String,
    version: u64,
    #[serde(default)]
    crc32: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Manifest {
    pub step: u64,
    pub run: String,
    #[serde(default)]
    pub starts: Vec<Start>,
    #[serde(default)]
    pub parent: Option<u64>,
    #[serde(default)]
    pub label: Label,
    pub writer: String,
    pub chunk_bytes: u64,
    pub files: BTreeMap<String, Attachment>,
    pub shards: BTreeMap<String, Shard>,
    pub tensors: BTreeMap<String, TensorEntry>,
}

/// What a checkpoint says of itself, for those who decide whether it stays.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Label {
    /// Nobody asked for this step: it is a safeguard, and goes once there are newer checkpoints.
    #[serde(default)]
    pub temporary: bool,
    /// How good its weights are.
    #[serde(default)]
    pub validation: Option<Validation>,
}

/// The result of an evaluation.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Validation {
    /// Finite; less is better.
    pub loss: f64,
    /// Names what it was measured on. Losses on different data are never compared.
    pub data: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Attachment {
    pub bytes: u64,
    pub crc32: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Shard {
    pub bytes: u64,
    pub header_bytes: u64,
    pub header_crc32: String,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct TensorEntry {
    pub dtype: DType,
    pub shape: Vec<u64>,
    pub boxes: Vec<BoxEntry>,
}

#[derive(Debug, Serialize, Deserialize)]
#[serde(from = "BoxFields")]
pub(crate) struct BoxEntry {
    #[serde(flatten)]
    pub region: TensorBox,
    pub pieces: Vec<PieceEntry>,
}

/// Read in place of [`BoxEntry`], because `flatten` would copy unknown fields into a tree many times their size.
#[derive(Deserialize)]
struct BoxFields {
    offset: Vec<u64>,
    shape: Vec<u64>,
    pieces: Vec<PieceEntry>,
}

impl From<BoxFields> for BoxEntry {
    fn from(BoxFields { offset, shape, pieces }: BoxFields) -> Self {
        Self { region: TensorBox { offset, shape }, pieces }
    }
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct PieceEntry {
    pub start: u64,
    pub end: u64,
    pub shard: String,
    /// Its name in the shard, where that is not the tensor's.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// Eight hexadecimal digits for each chunk.
    pub crc32: String,
}

impl PieceEntry {
    pub fn key<'a>(&'a self, tensor: &'a str) -> &'a str {
        self.key.as_deref().unwrap_or(tensor)
    }
}

/// A checksum as manifests spell it.
pub(crate) fn crc32(bytes: &[u8]) -> String {
    format!("{:08x}", crc32fast::hash(bytes))
}

/// Checks that a file of a checkpoint may have this name. No such name can lead out of the folder.
pub fn check_file_name(name: &str) -> Result<()> {
    let plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    if !plain || !(1..=MAX_FILE_NAME_BYTES).contains(&name.len()) || name.starts_with('.') {
        return Err(failure(format_args!(
            "{name:?} is no plain file name: use 1 to {MAX_FILE_NAME_BYTES} ASCII letters, digits, '.', '_' and '-', \
             with no '.' first"
        )));
    }
    if name.eq_ignore_ascii_case(MANIFEST) {
        Err(failure(format_args!("the name {MANIFEST} is taken by the manifest itself")))
    } else {
        Ok(())
    }
}

impl Manifest {
    pub fn encode(&self) -> Result<Vec<u8>> {
        self.check().map_err(|why| failure(format_args!("step {} cannot be saved: {why}", self.step)))?;
        let body = serde_json::to_string(self).map_err(failure)?;
        let rest = format!("{}\n", &body[1..]);
        let first = FirstLine { format: FORMAT.into(), version: VERSION, crc32: crc32(rest.as_bytes()) };
        let first = serde_json::to_string(&first).map_err(failure)?;
        let text = format!("{},\n{rest}", &first[..first.len() - 1]);
        if text.len() as u64 <= MAX_MANIFEST_BYTES {
            Ok(text.into_bytes())
        } else {
            Err(failure(format_args!("a manifest of {} bytes is over the limit of 1 GiB", text.len())))
        }
    }

    /// Reads and checks a manifest, and returns its checksum too.
    pub fn read(path: &Path) -> Result<(Self, String)> {
        let (file, size) = open_plain(path)?;
        let mut file = BufReader::new(file);
        let first = read_first_line(&mut file, path)?;
        if size > MAX_MANIFEST_BYTES {
            return Err(damaged(path, format_args!("its {size} bytes are over the limit of 1 GiB")));
        }
        let mut body = vec![b'{'];
        file.take(size).read_to_end(&mut body).to("read", path)?;
        if crc32(&body[1..]) != first.crc32 {
            return Err(damaged(path, "it does not match its checksum, so it was edited or cut short"));
        }
        let manifest: Self = serde_json::from_slice(&body).map_err(|cause| damaged(path, cause))?;
        manifest.check().map_err(|why| damaged(path, why))?;
        Ok((manifest, first.crc32))
    }

    pub fn lineage(&self) -> Lineage {
        Lineage::from_manifest(&self.run, &self.starts, self.step)
    }

    /// The names of the checkpoint's other files.
    pub fn file_names(&self) -> impl Iterator<Item = &String> {
        self.shards.keys().chain(self.files.keys())
    }

    /// Checks that each element of each tensor is stored once, and that each byte of each shard is accounted for.
    fn check(&self) -> Result<(), String> {
        if !(8..=MAX_CHUNK_BYTES).contains(&self.chunk_bytes) || !self.chunk_bytes.is_multiple_of(8) {
            return Err(format!("chunks of {} bytes are no multiple of 8 up to 16 MiB", self.chunk_bytes));
        }
        let mut names = BTreeSet::new();
        for name in self.file_names() {
            check_file_name(name).map_err(|error| error.to_string())?;
            // Some file systems ignore case.
            if !names.insert(name.to_ascii_lowercase()) {
                return Err(format!("two files are named {name}"));
            }
        }
        let mut filled: BTreeMap<&str, u128> =
            self.shards.iter().map(|(name, shard)| (name.as_str(), shard.header_bytes.into())).collect();
        let mut keys = BTreeSet::new();
        for (name, tensor) in &self.tensors {
            tensor.check_cover().map_err(|why| format!("{name:?} {why}"))?;
            for piece in tensor.boxes.iter().flat_map(|entry| &entry.pieces) {
                let shard = &piece.shard;
                let bytes = (piece.end - piece.start) * tensor.dtype.size() as u64;
                let Some(filled) = filled.get_mut(shard.as_str()) else {
                    return Err(format!("{name:?} has a piece in {shard:?}, which is none of the shards"));
                };
                *filled += u128::from(bytes);
                if !keys.insert((shard, piece.key(name))) {
                    return Err(format!("two pieces are both {:?} in {shard}", piece.key(name)));
                }
                if piece.crc32.len() as u128 != u128::from(bytes.div_ceil(self.chunk_bytes)) * 8 {
                    return Err(format!("{name:?} has the wrong number of checksums for its piece in {shard}"));
                }
            }
        }
        match self.shards.iter().find(|(name, shard)| filled[name.as_str()] != shard.bytes.into()) {
            Some((name, shard)) => Err(format!("the pieces in {name} do not add up to its {} bytes", shard.bytes)),
            None => Ok(()),
        }
    }
}

fn read_first_line(file: &mut BufReader<File>, path: &Path) -> Result<FirstLine> {
    let mut line = Vec::new();
    std::io::BufRead::read_until(&mut file.take(MAX_FIRST_LINE_BYTES), b'\n', &mut line).to("read", path)?;
    let first = line.strip_suffix(b",\n").and_then(|line| serde_json::from_slice(&[line, b"}"].concat()).ok());
    match first.filter(|first: &FirstLine| first.format == FORMAT && first.version > 0) {
        None => Err(damaged(path, "it does not start as flatshard's manifests do, which must not be edited")),
        Some(FirstLine { version, .. }) if version > VERSION => Err(failure(format_args!(
            "{} has format version {version}, and flatshard {} reads up to version {VERSION}; use a newer flatshard",
            path.display(),
            env!("CARGO_PKG_VERSION")
        ))),
        Some(first) => Ok(first),
    }
}

impl TensorEntry {
    fn check_cover(&self) -> Result<(), String> {
        if self.shape.len() > MAX_AXES || self.boxes.len() > MAX_BOXES {
            return Err(format!("is over the limit of {MAX_AXES} axes and {MAX_BOXES} boxes"));
        }
        let total = elements(&self.shape).filter(|count| count.checked_mul(self.dtype.size() as u64).is_some());
        let total = total.ok_or("has more bytes than 64 bits can count")?;
        let mut covered = 0;
        for (index, BoxEntry { region, pieces }) in self.boxes.iter().enumerate() {
            let count = region.elements_within(&self.shape).ok_or("has a box that is empty or reaches outside it")?;
            if self.boxes[..index].iter().any(|earlier| earlier.region.overlaps(region)) {
                return Err(format!("has boxes that overlap, one of them at {:?}", region.offset));
            }
            let mut next = 0;
            for &PieceEntry { start, end, .. } in pieces {
                match start.cmp(&next) {
                    std::cmp::Ordering::Less => return Err(format!("has pieces that overlap at element {start}")),
                    std::cmp::Ordering::Greater => return Err(format!("lacks elements {next}..{start}")),
                    _ if end <= start || end > count => {
                        return Err(format!("has a piece {start}..{end} in a box of {count} elements"));
                    }
                    _ => next = end,
                }
            }
            if next != count {
                return Err(format!("lacks elements {next}..{count}"));
            }
            covered += count;
        }
        if covered == total { Ok(()) } else { Err(format!("has boxes for only {covered} of its {total} elements")) }
    }
}
