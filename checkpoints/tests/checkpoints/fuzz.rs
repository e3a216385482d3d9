//! Manifests and shards that lie, with right checksums. Each must give an error or the true values, in little memory.

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::fs;
use std::path::Path;

use flatshard_checkpoints::hf::Export;
use flatshard_checkpoints::{Checkpoint, ErrorKind, Result};
use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use serde_json::{Value, json};

use crate::support::{Save, cases, fast_tempdir, forge_manifest, manifest_body};

/// One chunk of the largest size that a manifest may ask for, and a little more.
const MEMORY_CAP: usize = 17 << 20;

thread_local!(static ALLOCATED: Cell<usize> = const { Cell::new(0) });

/// Adds up what each thread asks for.
struct Counting;

// SAFETY: it passes each call on to the system's allocator, and its counter allocates nothing.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATED.set(ALLOCATED.get().saturating_add(layout.size()));
        // SAFETY: the caller's promises are those that the system's allocator needs.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        // SAFETY: as above.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// Fails if all that `act` allocates on this thread adds up to more than the cap.
pub fn under_memory_cap<T>(act: impl FnOnce() -> T) -> T {
    ALLOCATED.set(0);
    let outcome = act();
    assert!(ALLOCATED.get() < MEMORY_CAP, "{} bytes were allocated", ALLOCATED.get());
    outcome
}

/// Uses a checkpoint in every way, under the memory cap, and returns the first error.
fn exercise(step: &Path) -> Result<()> {
    under_memory_cap(|| {
        let checkpoint = Checkpoint::open(step)?;
        let verified = checkpoint.verify(&mut |_| ()).into_iter().next().map_or(Ok(()), Err);
        for tensor in checkpoint.tensors() {
            let mut out = vec![0; (tensor.elements().min(64) * tensor.dtype.size() as u64) as usize];
            let read = checkpoint.read(tensor.name, 0, &mut out);
            assert!(read.is_ok() || verified.is_err(), "verify missed {read:?}");
        }
        let _ = Export::default().run(&checkpoint, fast_tempdir().path(), &mut |_| ());
        verified
    })
}

fn manifest(step: &Path) -> Value {
    serde_json::from_str(&format!("{{{}", manifest_body(step))).unwrap()
}

fn forge(step: &Path, manifest: &Value) {
    forge_manifest(step, &manifest.to_string().as_bytes()[1..]);
}

/// JSON pointers to everything in a value.
fn pointers(value: &Value, at: String, all: &mut Vec<String>) {
    match value {
        Value::Array(items) => items.iter().enumerate().for_each(|(i, item)| pointers(item, format!("{at}/{i}"), all)),
        Value::Object(fields) => {
            for (key, item) in fields.iter() {
                pointers(item, format!("{at}/{}", key.replace('/', "~1")), all);
            }
        }
        _ => {}
    }
    all.push(at);
}

/// Puts each lie, or else a copy of another part of the document, in a random place.
fn mutate(document: &mut Value, lies: &[(Index, Option<Value>, Index)]) {
    for (place, lie, source) in lies {
        let mut all = Vec::new();
        pointers(document, String::new(), &mut all);
        let lie = lie.clone().unwrap_or_else(|| document.pointer(source.get::<String>(&all)).unwrap().clone());
        *document.pointer_mut(place.get::<String>(&all)).unwrap() = lie;
    }
}

fn lies() -> impl Strategy<Value = Vec<(Index, Option<Value>, Index)>> {
    let numbers = [0, 1, 8, 17, 35, 1 << 24, 1 << 32, 1 << 40, 1 << 62, 1 << 63, u64::MAX].map(Value::from);
    let others = json!([-1, 1e30, null, "", "../x", "/x", "F64", "U8", "éééé", [], {}, [0, u64::MAX, u64::MAX], [35]]);
    let values = [&numbers[..], &numbers[..], others.as_array().unwrap()].concat();
    vec((any::<Index>(), proptest::option::weighted(0.8, select(values)), any::<Index>()), 1..4)
}

proptest! {
    #![proptest_config(cases(1000))]

    #[test]
    fn manifests_with_random_lies_do_no_harm(lies in lies()) {
        let root = fast_tempdir();
        let step = Save::step(1).to(root.path()).path;
        let mut manifest = manifest(&step);
        mutate(&mut manifest, &lies);
        forge(&step, &manifest);
        prop_assert!(exercise(&step).err().is_none_or(|error| error.kind() == ErrorKind::DamagedCheckpoint));
    }

    #[test]
    fn manifests_with_random_bytes_do_no_harm(edits in vec(any::<(Index, u8, bool)>(), 1..4)) {
        let root = fast_tempdir();
        let step = Save::step(1).to(root.path()).path;
        let mut body = manifest_body(&step).into_bytes();
        for (place, byte, insert) in edits {
            let at = place.index(body.len());
            body.splice(at..at + usize::from(!insert), [byte]);
        }
        forge_manifest(&step, &body);
        prop_assert!(exercise(&step).err().is_none_or(|error| error.kind() == ErrorKind::DamagedCheckpoint));
    }

    #[test]
    fn shard_headers_with_random_lies_do_no_harm(lies in lies(), length in proptest::option::weighted(0.1, any::<u64>())) {
        let root = fast_tempdir();
        let step = Save::step(1).to(root.path()).path;
        let name = "rank-00001.safetensors";
        let mut manifest = manifest(&step);
        let file = fs::read(step.join(name)).unwrap();
        let (header, data) = file.split_at(manifest["shards"][name]["header_bytes"].as_u64().unwrap() as usize);
        let mut header: Value = serde_json::from_slice(&header[8..]).unwrap();
        mutate(&mut header, &lies);
        let text = header.to_string();
        let length = length.map_or(text.len() as u64, |length| length >> (length % 64));
        let header = [&length.to_le_bytes(), text.as_bytes()].concat();
        fs::write(step.join(name), [&header, data].concat()).unwrap();
        manifest["shards"][name] = json!({
            "bytes": header.len() + data.len(),
            "header_bytes": header.len(),
            "header_crc32": format!("{:08x}", crc32fast::hash(&header)),
        });
        forge(&step, &manifest);
        prop_assert!(exercise(&step).err().is_none_or(|error| error.to_string().contains(name)));
    }
}

#[test]
fn each_kind_of_lie_is_named() {
    let root = fast_tempdir();
    let step = Save::step(1).to(root.path()).path;
    let honest = manifest(&step);
    let w = "/tensors/weights~1w";
    let whole_box = honest.pointer(&format!("{w}/boxes/0")).unwrap();
    let attachment = |name: &str| json!({ name: { "bytes": 1, "crc32": "00000000" } });
    for (place, lie, cause) in [
        (format!("{w}/shape"), json!([1u64 << 40, 1u64 << 40]), "more bytes than 64 bits"),
        (format!("{w}/shape"), json!([1u64 << 40, 7]), "only 35 of its"),
        (format!("{w}/shape"), json!(vec![1; 33]), "limit of 32 axes"),
        (format!("{w}/boxes"), json!([whole_box, whole_box]), "boxes that overlap"),
        (format!("{w}/boxes/0/offset/0"), json!(u64::MAX), "reaches outside"),
        (format!("{w}/boxes/0/pieces/1/start"), json!(16), "pieces that overlap"),
        (format!("{w}/boxes/0/pieces/1/start"), json!(18), "lacks elements 17..18"),
        (format!("{w}/boxes/0/pieces/1/shard"), json!("../rank-00001.safetensors"), "none of the shards"),
        (format!("{w}/boxes/0/pieces/1/shard"), json!("rank-00000.safetensors"), "two pieces are both"),
        (format!("{w}/boxes/0/pieces/1/crc32"), json!(""), "wrong number of checksums"),
        ("/shards/rank-00000.safetensors/bytes".into(), json!(1u64 << 50), "do not add up"),
        ("/files/mark.bin/bytes".into(), json!(1u64 << 50), "it has 1 bytes"),
        ("/files".into(), attachment("../mark.bin"), "no plain file name"),
        ("/files".into(), attachment(root.path().join("mark.bin").to_str().unwrap()), "no plain file name"),
        ("/chunk_bytes".into(), json!(0), "chunks of 0 bytes"),
        ("/chunk_bytes".into(), json!(1u64 << 40), "up to 16 MiB"),
    ] {
        let mut manifest = honest.clone();
        *manifest.pointer_mut(&place).unwrap() = lie;
        forge(&step, &manifest);
        let error = exercise(&step).unwrap_err();
        assert!(error.to_string().contains(cause), "{place}: {error}");
    }
    // Fields that a later release may add are skipped, however deep they are.
    let deep = format!("\"later\":{}{},{}", "[".repeat(100_000), "]".repeat(100_000), &honest.to_string()[1..]);
    forge_manifest(&step, deep.as_bytes());
    exercise(&step).unwrap();
}
