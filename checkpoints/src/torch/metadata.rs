//! `.metadata`: the items of a distributed checkpoint, and where each of their chunks lies.

use std::collections::{BTreeMap, HashMap};
use std::io::Read;
use std::ops::Range;
use std::path::{Component, Path};
use std::rc::Rc;

use super::pickle::Value;
use super::unpickle::unpickle;
use crate::dtype::elements;
use crate::error::{IoContext, Result, damaged, failure};
use crate::open::open_plain;
use crate::tensor_box::TensorBox;

pub(super) const METADATA: &str = ".metadata";
const MAX_METADATA_BYTES: u64 = 1 << 30;
/// Chunks are compared in pairs.
const MAX_CHUNKS: usize = 1 << 14;

/// Where an archive lies.
#[derive(Clone)]
pub(super) struct Place {
    /// Within the folder.
    pub file: Rc<str>,
    pub bytes: Range<u64>,
}

pub(super) struct Chunk {
    pub region: TensorBox,
    pub place: Place,
}

pub(super) enum Item {
    /// Its chunks lie within it, are not empty, and have as many elements as it has.
    Tensor { shape: Vec<u64>, chunks: Vec<Chunk> },
    /// Any other value.
    Bytes(Place),
}

pub(super) struct Metadata {
    pub items: BTreeMap<String, Item>,
    /// Each item's place in the state dict that was saved, if the writer noted that.
    pub positions: HashMap<String, usize>,
}

/// By the item's name and the chunk's offset.
type Places<'a> = HashMap<(&'a str, Option<Vec<u64>>), Place>;

fn is_metadata_class(module: &str, name: &str) -> bool {
    const RECORDS: [&str; 8] = [
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "TensorStorageMetadata",
        "TensorProperties",
        "_MEM_FORMAT_ENCODING",
    ];
    const DTYPES: [&str; 6] = ["float", "bfloat", "int", "uint", "bool", "complex"];
    match module {
        "torch.distributed.checkpoint.metadata" => RECORDS.contains(&name),
        "torch.distributed.checkpoint.filesystem" => name == "_StorageInfo",
        "torch.distributed._shard.sharded_tensor.metadata" => {
            matches!(name, "TensorProperties" | "MEM_FORMAT_ENCODING")
        }
        "torch.serialization" => name == "_get_layout",
        "torch" => name == "Size" || DTYPES.iter().any(|kind| name.starts_with(kind)),
        "pathlib" | "pathlib._local" => matches!(name, "PosixPath" | "WindowsPath"),
        "collections" => name == "OrderedDict",
        _ => false,
    }
}

pub(super) fn read(path: &Path) -> Result<Metadata> {
    let refusal = |why: String| failure(format_args!("{} cannot be read: {why}", path.display()));
    let (file, size) = open_plain(path)?;
    if size > MAX_METADATA_BYTES {
        return Err(refusal(format!("it is larger than {MAX_METADATA_BYTES} bytes")));
    }
    let mut bytes = Vec::with_capacity(size as usize);
    file.take(size).read_to_end(&mut bytes).to("read", path)?;
    let pickle = unpickle(&bytes, is_metadata_class).map_err(refusal)?;
    let mut places = places(pickle.root()).map_err(refusal)?;

    let entries = pickle.root().field("state_dict_metadata").and_then(Value::entries);
    // A chunk takes a value or more of its own, unless tensors share one long list of them.
    let mut chunks_left = pickle.nodes.len();
    let mut items = BTreeMap::new();
    for (name, entry) in entries.ok_or_else(|| damaged(path, "it lists no items"))? {
        let name = name.name().ok_or_else(|| damaged(path, "an item's name is too long, or no text"))?;
        let item = match entry.call() {
            Some(("BytesStorageMetadata", _)) => places.remove(&(name, None)).map(Item::Bytes),
            _ => tensor(name, entry, &mut places, &mut chunks_left),
        };
        let why = format_args!("the chunks of {name:?} do not fill it, are not stored, or are more than {MAX_CHUNKS}");
        items.insert(name.to_owned(), item.ok_or_else(|| damaged(path, why))?);
    }
    // The items themselves are listed rank by rank.
    let in_order = pickle.root().field("planner_data").and_then(Value::entries).into_iter().flatten();
    let in_order = in_order.filter_map(|(name, _)| name.name().filter(|name| items.contains_key(*name)));
    let mut positions = HashMap::new();
    for (position, name) in in_order.enumerate() {
        positions.insert(name.to_owned(), position);
    }
    Ok(Metadata { items, positions })
}

fn places(root: Value<'_>) -> Result<Places<'_>, String> {
    let malformed = || "it does not say where its chunks lie".to_owned();
    let mut files: HashMap<&str, Rc<str>> = HashMap::new();
    let mut places = Places::new();
    for (index, info) in root.field("storage_data").and_then(Value::entries).ok_or_else(malformed)? {
        let name = index.field("fqn").and_then(Value::name).ok_or_else(malformed)?;
        let file = info.field("relative_path").and_then(Value::name).ok_or_else(malformed)?;
        let start = info.field("offset").and_then(Value::count).ok_or_else(malformed)?;
        let length = info.field("length").and_then(Value::count).ok_or_else(malformed)?;
        if !Path::new(file).components().all(|part| matches!(part, Component::Normal(_))) {
            return Err(format!("it names {file:?}, which lies outside the folder"));
        }
        if info.field("transform_descriptors").and_then(|transforms| transforms.item(0)).is_some() {
            return Err("its chunks are compressed or encrypted; save it without the writer's extensions".into());
        }
        let file = files.entry(file).or_insert_with(|| file.into()).clone();
        let offset = index.field("offset").and_then(Value::sizes);
        // Both are below 2⁶³.
        places.insert((name, offset), Place { file, bytes: start..start + length });
    }
    Ok(places)
}

fn tensor<'a>(name: &'a str, entry: Value<'a>, places: &mut Places<'a>, chunks_left: &mut usize) -> Option<Item> {
    let shape = entry.field("size")?.sizes()?;
    let listed = entry.field("chunks")?.items().filter(|chunks| chunks.len() <= MAX_CHUNKS)?;
    *chunks_left = chunks_left.checked_sub(listed.len())?;
    let mut unfilled = elements(&shape)?;
    let mut chunks = Vec::new();
    for chunk in listed {
        let region = TensorBox { offset: chunk.field("offsets")?.sizes()?, shape: chunk.field("sizes")?.sizes()? };
        // Of a rank that has no part of the tensor.
        if region.shape.contains(&0) {
            continue;
        }
        unfilled = unfilled.checked_sub(region.elements_within(&shape)?)?;
        let place = places.remove(&(name, Some(region.offset.clone())))?;
        chunks.push(Chunk { region, place });
    }
    (unfilled == 0).then_some(Item::Tensor { shape, chunks })
}
