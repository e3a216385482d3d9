//! The header of a safetensors file: a length, then JSON that says where each tensor lies.

use std::collections::BTreeMap;
use std::fmt;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use serde::de::{self, MapAccess};
use serde::{Deserialize, Serialize};

use crate::dtype::{DType, elements};
use crate::error::{IoContext, Result, damaged, failure};
use crate::open::check_is_no_lfs_pointer;

/// The limit that the safetensors library sets too.
const MAX_HEADER_BYTES: u64 = 100_000_000;
pub(crate) const METADATA: &str = "__metadata__";

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Entry {
    pub dtype: DType,
    pub shape: Vec<u64>,
    /// Counted from the end of the header.
    pub data_offsets: [u64; 2],
}

#[derive(Debug, Default)]
pub(crate) struct Header {
    pub metadata: BTreeMap<String, String>,
    pub entries: BTreeMap<String, Entry>,
}

impl Header {
    /// Places a tensor after the `filled` bytes of those before it, and moves `filled` on.
    pub fn push(&mut self, name: String, dtype: DType, shape: Vec<u64>, bytes: u64, filled: &mut u64) {
        self.entries.insert(name, Entry { dtype, shape, data_offsets: [*filled, *filled + bytes] });
        *filled += bytes;
    }

    /// The length and the JSON, padded so that the data starts at a multiple of 8 bytes.
    pub fn encode(&self) -> Result<Vec<u8>> {
        #[derive(Serialize)]
        struct Json<'a> {
            __metadata__: &'a BTreeMap<String, String>,
            #[serde(flatten)]
            entries: &'a BTreeMap<String, Entry>,
        }
        let mut bytes = vec![0; 8];
        serde_json::to_writer(&mut bytes, &Json { __metadata__: &self.metadata, entries: &self.entries })
            .map_err(failure)?;
        bytes.resize(bytes.len().next_multiple_of(8), b' ');
        let length = bytes.len() as u64 - 8;
        if length > MAX_HEADER_BYTES {
            let count = self.entries.len();
            return Err(failure(format_args!("{count} tensors are too many for one safetensors file")));
        }
        bytes[..8].copy_from_slice(&length.to_le_bytes());
        Ok(bytes)
    }

    /// Reads a header whose tensors exactly fill the rest of the file, and says where their data starts.
    pub fn read(file: &File, path: &Path) -> Result<(Self, u64)> {
        let size = file.metadata().to("read", path)?.len();
        let mut length = [0; 8];
        file.read_exact_at(&mut length, 0).to("read", path)?;
        check_is_no_lfs_pointer(path, &length)?;
        let length = u64::from_le_bytes(length);
        if length > MAX_HEADER_BYTES.min(size.saturating_sub(8)) {
            let why = format_args!("it is cut short or no safetensors file (a header of {length} bytes in {size})");
            return Err(damaged(path, why));
        }
        let mut text = vec![0; length as usize];
        file.read_exact_at(&mut text, 8).to("read", path)?;
        let header: Self = serde_json::from_slice(&text)
            .map_err(|cause| damaged(path, format_args!("its header cannot be read ({cause})")))?;
        header.check(size - 8 - length).map_err(|why| damaged(path, why))?;
        Ok((header, 8 + length))
    }

    fn check(&self, data_bytes: u64) -> Result<(), String> {
        let mut entries: Vec<_> = self.entries.iter().collect();
        entries.sort_by_key(|(_, entry)| entry.data_offsets);
        let mut filled = 0;
        for (name, Entry { dtype, shape, data_offsets: [start, end] }) in entries {
            if *start != filled {
                return Err(format!("{name} starts at byte {start}, but the tensor before it ends at {filled}"));
            }
            let bytes = elements(shape).and_then(|count| count.checked_mul(dtype.size() as u64));
            if bytes.is_none() || bytes != end.checked_sub(*start) {
                return Err(format!("the shape of {name} does not fit its bytes {start}..{end}"));
            }
            filled = *end;
        }
        if filled == data_bytes {
            Ok(())
        } else {
            Err(format!("it has {data_bytes} bytes of data, and its header describes {filled}"))
        }
    }
}

// By hand, because `#[serde(flatten)]` would first copy the whole header into a tree many times its size.
impl<'de> Deserialize<'de> for Header {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        struct Visitor;
        impl<'de> de::Visitor<'de> for Visitor {
            type Value = Header;

            fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.write_str("an object of tensors")
            }

            fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Header, A::Error> {
                let mut header = Header::default();
                while let Some(name) = map.next_key::<String>()? {
                    if name == METADATA {
                        header.metadata = map.next_value::<Option<_>>()?.unwrap_or_default();
                    } else if header.entries.insert(name.clone(), map.next_value()?).is_some() {
                        return Err(de::Error::custom(format_args!("{name} appears twice")));
                    }
                }
                Ok(header)
            }
        }
        deserializer.deserialize_map(Visitor)
    }
}
