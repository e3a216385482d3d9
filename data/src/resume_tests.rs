//! Whatever changes between resumes, an epoch takes each token and record once, and none that is held out.

use std::collections::BTreeSet;
use std::path::Path;

use clap::Parser;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use crate::hashes::Hasher;
use crate::model::ModelSource;
use crate::settings::DataSettings;
use crate::{Data, DataOptions, DataPosition, Dataset, Inputs, Start};

/// A file's number of records, and whether they are completions.
const FILES: [(usize, bool); 4] = [(150, false), (40, true), (9, false), (25, true)];

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    settings: DataSettings,
}

/// One job of a run.
#[derive(Clone, Debug)]
struct Leg {
    seq_length: usize,
    pack: bool,
    seed: u64,
    adds_file: bool,
    /// How much of an epoch it takes.
    share: f64,
}

fn legs() -> impl Strategy<Value = Vec<Leg>> {
    // The documents give over 2,048 samples of 16 tokens, and so are shuffled in lanes.
    let lengths = prop::sample::select(vec![16, 17, 40, 300]);
    let leg = (lengths, any::<bool>(), 0..2u64, any::<bool>(), 0.0..0.7);
    let leg =
        leg.prop_map(|(seq_length, pack, seed, adds_file, share)| Leg { seq_length, pack, seed, adds_file, share });
    prop::collection::vec(leg, 2..7)
}

fn write_files(folder: &Path) {
    for (file, (records, are_completions)) in FILES.into_iter().enumerate() {
        let line = |record: usize| match are_completions {
            true => format!(r#"{{"prompt": "{file} {record}", "completion": "{}"}}"#, "x".repeat(record % 7)),
            false => format!(r#"{{"text": "{file} {record} {}"}}"#, "x".repeat(record * 37 % 700)),
        };
        std::fs::write(folder.join(format!("{file}.jsonl")), Vec::from_iter((0..records).map(line)).join("\n"))
            .unwrap();
    }
}

fn open(folder: &Path, files: usize, leg: &Leg, start: Start) -> Data {
    let paths = Vec::from_iter((0..files).map(|file| format!("{}/{file}.jsonl", folder.display()))).join(" ");
    let flags = format!(
        "train --split 80,20 --seq-length {} --pack={} --data-cache-path {} --data-path {paths}",
        leg.seq_length,
        leg.pack,
        folder.display()
    );
    let settings = &Flags::parse_from(flags.split(' ')).settings;
    let inputs = Inputs::find(settings, &mut Hasher::alone(folder.to_owned())).unwrap();
    let model = &ModelSource::builtin().files;
    let options = DataOptions {
        settings,
        kind: crate::RecordKind::Text,
        model,
        vocab_size: 257,
        max_positions: 128,
        seed: leg.seed,
        planned_samples: None,
        check: || Ok(()),
    };
    Data::open_at(start, &inputs, options).unwrap()
}

/// A file's number, a record's, and the place of a target in it. A completion is one unit.
type Unit = (usize, u64, u64);

fn units(data: &Dataset, samples: std::ops::Range<u64>) -> impl Iterator<Item = Unit> {
    samples.flat_map(|sample| data.origins(sample)).flat_map(|origin| {
        let file: usize = Path::new(&origin.file).file_stem().unwrap().to_str().unwrap().parse().unwrap();
        let record = origin.record.unwrap();
        origin.tokens.unwrap_or(0..1).map(move |token| (file, record, token))
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 12, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn each_epoch_takes_all_but_the_held_out_units_once(legs in legs()) {
        let folder = tempfile::tempdir().unwrap();
        write_files(folder.path());
        let mut files = 2;
        let mut samples = 0;
        let mut position: Option<DataPosition> = None;
        let mut taken = BTreeSet::new();
        let mut held_out = BTreeSet::new();
        for leg in legs {
            files = FILES.len().min(files + usize::from(leg.adds_file));
            let start = position.as_ref().map_or(Start::Fresh, |position| Start::Saved(position, samples));
            let data = open(folder.path(), files, &leg, start);
            let validation = data.validation.unwrap();
            held_out.extend(units(&validation, 0..validation.samples()));
            // What a new run on these files trains on.
            let fresh = open(folder.path(), files, &leg, Start::Fresh).train;
            let epoch: BTreeSet<Unit> = units(&fresh, 0..fresh.samples()).collect();
            prop_assert!(epoch.is_disjoint(&held_out));

            let end = samples + (leg.share * data.train.samples() as f64) as u64;
            for unit in units(&data.train, samples..end) {
                if taken.len() == epoch.len() {
                    taken.clear();
                }
                prop_assert!(epoch.contains(&unit) && taken.insert(unit), "{unit:?}, after {} of {}", taken.len(), epoch.len());
            }
            samples = end;
            position = Some(serde_json::from_slice(&serde_json::to_vec(&data.train.position(samples)).unwrap()).unwrap());
        }
    }
}
