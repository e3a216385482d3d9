//! What `torch.save` writes: an uncompressed ZIP with a pickle, `NAME/data.pkl`, and each storage as `NAME/data/KEY`.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rawzip::{CompressionMethod, ZipLocator};

use super::pickle::Value;
use super::unpickle::unpickle;
use super::view::View;
use crate::dtype::DType;
use crate::error::{Error, IoContext, Result, damaged, failure};
use crate::open::check_is_no_lfs_pointer;

const MAX_PICKLE_BYTES: u64 = 64 << 20;
const MAX_RECORDS: usize = 1 << 20;
/// Holds a record's entry in the ZIP's directory.
const DIRECTORY_BUFFER_BYTES: usize = 4096;
const CHECKSUM_BLOCK_BYTES: u64 = 1 << 20;
/// The pickled number that files began with before PyTorch 1.6.
const OLD_MAGIC: &[u8] = b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46";

const STORAGES: [(&str, DType); 10] = [
    ("FloatStorage", DType::F32),
    ("BFloat16Storage", DType::BF16),
    ("HalfStorage", DType::F16),
    ("DoubleStorage", DType::F64),
    ("LongStorage", DType::I64),
    ("IntStorage", DType::I32),
    ("ShortStorage", DType::I16),
    ("CharStorage", DType::I8),
    ("ByteStorage", DType::U8),
    ("BoolStorage", DType::Bool),
];

fn is_tensor_class(module: &str, name: &str) -> bool {
    match module {
        "collections" => name == "OrderedDict",
        "torch._utils" => matches!(name, "_rebuild_tensor_v2" | "_rebuild_parameter"),
        "torch" => name == "Size" || STORAGES.iter().any(|(storage, _)| *storage == name),
        _ => false,
    }
}

/// A file in the ZIP.
struct Record {
    /// In the file that holds the archive.
    bytes: Range<u64>,
    crc32: u32,
}

/// An archive, which may be only a part of its file.
pub(crate) struct Archive<'a> {
    file: &'a File,
    path: &'a Path,
    /// Without the first folder of their names.
    records: HashMap<Vec<u8>, Record>,
}

struct Window<'a> {
    file: &'a File,
    bytes: Range<u64>,
}

impl rawzip::ReaderAt for Window<'_> {
    fn read_at(&self, out: &mut [u8], offset: u64) -> io::Result<usize> {
        let start = self.bytes.start.saturating_add(offset).min(self.bytes.end);
        let count = (self.bytes.end - start).min(out.len() as u64);
        FileExt::read_at(self.file, &mut out[..count as usize], start)
    }
}

impl<'a> Archive<'a> {
    /// `bytes` lie within the file.
    pub fn open(file: &'a File, path: &'a Path, bytes: Range<u64>) -> Result<Self> {
        check_start(file, path, bytes.start)?;
        let no_zip = |cause: rawzip::Error| damaged(path, format_args!("its ZIP archive cannot be read ({cause})"));
        let length = bytes.end - bytes.start;
        let mut buffer = [0; DIRECTORY_BUFFER_BYTES];
        let zip = ZipLocator::new().locate_in_reader(Window { file, bytes: bytes.clone() }, &mut buffer, length);
        let zip = zip.map_err(|(_, cause)| no_zip(cause))?;
        let mut records = HashMap::new();
        let mut entries = zip.entries(&mut buffer);
        while let Some(entry) = entries.next_entry().map_err(no_zip)? {
            if entry.compression_method() != CompressionMethod::STORE {
                let path = path.display();
                return Err(failure(format_args!("{path} is compressed; load it in PyTorch, and save it again")));
            }
            let (start, end) = zip.get_entry(entry.wayfinder()).map_err(no_zip)?.compressed_data_range();
            if start > end || end > length {
                return Err(damaged(path, "a record reaches beyond its ZIP archive"));
            }
            if records.len() == MAX_RECORDS {
                return Err(damaged(path, format_args!("its ZIP archive has more than {MAX_RECORDS} records")));
            }
            let name = entry.file_path();
            let name = name.as_bytes().splitn(2, |&byte| byte == b'/').last().unwrap_or_default();
            let record = Record { bytes: bytes.start + start..bytes.start + end, crc32: entry.crc32() };
            records.insert(name.to_owned(), record);
        }
        let archive = Self { file, path, records };
        if archive.records.contains_key(&b"byteorder"[..]) && archive.read("byteorder")? != b"little" {
            let path = path.display();
            return Err(failure(format_args!("{path} is big-endian; save it again on a little-endian machine")));
        }
        Ok(archive)
    }

    /// The one tensor that it holds, after a check of its storage against the ZIP's checksum.
    pub fn checked_tensor(&self) -> Result<View> {
        let bytes = self.read("data.pkl")?;
        let pickle = unpickle(&bytes, is_tensor_class).map_err(|why| self.refusal(why))?;
        let (view, storage) = self.view(pickle.root())?;
        let mut checksum = crc32fast::Hasher::new();
        let mut block = Vec::new();
        for start in storage.bytes.clone().step_by(CHECKSUM_BLOCK_BYTES as usize) {
            block.resize((storage.bytes.end - start).min(CHECKSUM_BLOCK_BYTES) as usize, 0);
            self.file.read_exact_at(&mut block, start).to("read", self.path)?;
            checksum.update(&block);
        }
        self.check(storage, checksum.finalize())?;
        Ok(view)
    }

    /// The tensors of the state dict that it holds.
    pub fn state_dict(&self) -> Result<BTreeMap<String, View>> {
        let bytes = self.read("data.pkl")?;
        let pickle = unpickle(&bytes, is_tensor_class).map_err(|why| self.refusal(why))?;
        let no_state_dict = || self.refusal("it holds more than named tensors; save the model's state_dict() alone");
        let mut tensors = BTreeMap::new();
        for (name, tensor) in pickle.root().entries().ok_or_else(no_state_dict)? {
            let name = name.name().filter(|_| tensor.call().is_some()).ok_or_else(no_state_dict)?;
            tensors.insert(name.to_owned(), self.view(tensor)?.0);
        }
        Ok(tensors)
    }

    /// The plain data of any other value. It may name any class, as Megatron's `args` do, since classes are dropped.
    pub fn plain_data(&self) -> Result<serde_json::Value> {
        let bytes = self.read("data.pkl")?;
        let pickle = unpickle(&bytes, |_, _| true).map_err(|why| self.refusal(why))?;
        pickle.root().to_json().ok_or_else(|| self.refusal("a setting in it unfolds to more than 16 MiB"))
    }

    fn refusal(&self, why: impl std::fmt::Display) -> Error {
        failure(format_args!("{} cannot be read: {why}", self.path.display()))
    }

    fn record(&self, name: &str) -> Result<&Record> {
        let record = self.records.get(name.as_bytes());
        record.ok_or_else(|| damaged(self.path, format_args!("its ZIP archive lacks {name:?}")))
    }

    fn read(&self, name: &str) -> Result<Vec<u8>> {
        let record = self.record(name)?;
        let length = record.bytes.end - record.bytes.start;
        if length > MAX_PICKLE_BYTES {
            return Err(self.refusal(format_args!("its {name} is larger than {MAX_PICKLE_BYTES} bytes")));
        }
        let mut bytes = vec![0; length as usize];
        self.file.read_exact_at(&mut bytes, record.bytes.start).to("read", self.path)?;
        self.check(record, crc32fast::hash(&bytes))?;
        Ok(bytes)
    }

    fn check(&self, record: &Record, found: u32) -> Result<()> {
        // PyTorch can be told to write no checksums.
        if record.crc32 == found || record.crc32 == 0 {
            return Ok(());
        }
        Err(damaged(self.path, format_args!("bytes {:?} fail their checksum", record.bytes)))
    }

    fn view(&self, tensor: Value<'_>) -> Result<(View, &Record)> {
        let parts = TensorParts::of(tensor).ok_or_else(|| damaged(self.path, "a tensor's pickle is malformed"))?;
        let storage = self.record(&format!("data/{}", parts.key))?;
        let view = View::new(storage.bytes.clone(), parts.dtype, parts.offset, parts.shape, parts.strides);
        Ok((view.ok_or_else(|| damaged(self.path, "a tensor reaches beyond its storage"))?, storage))
    }
}

/// The arguments of `_rebuild_tensor_v2`.
struct TensorParts<'a> {
    dtype: DType,
    key: &'a str,
    offset: u64,
    shape: Vec<u64>,
    strides: Vec<u64>,
}

impl<'a> TensorParts<'a> {
    fn of(value: Value<'a>) -> Option<Self> {
        let tensor = match value.call()? {
            ("_rebuild_parameter", args) => args.item(0)?,
            _ => value,
        };
        let ("_rebuild_tensor_v2", args) = tensor.call()? else { return None };
        // ("storage", its class, its key, its device, its elements)
        let storage = args.item(0)?.persistent_id()?;
        let class = storage.item(1)?.class_name()?;
        Some(Self {
            dtype: STORAGES.iter().find(|(name, _)| *name == class)?.1,
            key: storage.item(2)?.name()?,
            offset: args.item(1)?.count()?,
            shape: args.item(2)?.sizes()?,
            strides: args.item(3)?.sizes()?,
        })
    }
}

/// Explains what is no ZIP by its first bytes.
fn check_start(file: &File, path: &Path, start: u64) -> Result<()> {
    let mut first = [0; 8];
    file.read_exact_at(&mut first, start).to("read", path)?;
    check_is_no_lfs_pointer(path, &first)?;
    match &first[..] {
        [b'P', b'K', ..] => Ok(()),
        OLD_MAGIC => Err(failure(format_args!(
            "{} has the format of PyTorch before 1.6; load the model in Transformers, and call save_pretrained",
            path.display()
        ))),
        _ => Err(damaged(path, format_args!("no archive of torch.save starts at its byte {start}"))),
    }
}
