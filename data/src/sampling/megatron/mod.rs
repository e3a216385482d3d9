//! The training samples of Megatron's `GPTDataset` and `BlendedDataset`, in their order.
//!
//! Each `.bin` file is a **dataset**, whose documents `--split` cuts in their order. All of that depends on how many
//! samples the run was to take, so a run keeps the number that it began with.

mod blend;
mod shuffled;

use std::ops::Range;

use flatshard_base::{Error, Result, ensure};
use serde::{Deserialize, Serialize};

use self::blend::{GreedyBlend, normalize};
use self::shuffled::Shuffled;
use super::position::DataPosition;
use super::ranges::Ranges;
use super::source::Source;
use crate::formats::megatron::Documents;
use crate::hashes::digest;
use crate::open::DataOptions;

/// How many more samples than its share a dataset of a blend is prepared for.
const SURPLUS: f64 = 0.005;

/// What a checkpoint holds of the order.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct MegatronPosition {
    /// `None` for one epoch.
    pub planned_samples: Option<u64>,
    /// Of all else that decides it.
    pub id: String,
}

#[derive(Debug)]
struct Dataset {
    source: usize,
    /// Among the source's parts, and so among its files.
    part: usize,
    shuffled: Shuffled,
}

#[derive(Debug)]
pub(crate) struct MegatronOrder {
    datasets: Vec<Dataset>,
    blend: GreedyBlend,
}

impl MegatronOrder {
    /// Also writes what it holds out, and what it follows from, into `position`.
    pub fn new(sources: &[Source], position: &mut DataPosition, options: DataOptions) -> Result<Self> {
        let DataOptions { settings, seed, max_positions, .. } = options;
        ensure!(!settings.no_shuffle, "--no-shuffle contradicts Megatron's order, which --sample-order asks for");
        let seed = u32::try_from(seed).map_err(|_| Error::invalid("Megatron's order needs a --seed below 2³²"))?;
        let seq_length = settings.seq_length(max_positions) as u64;
        let planned_samples = position.megatron.as_ref().map_or(options.planned_samples, |saved| saved.planned_samples);
        let is_weighted = crate::blend_weights(&settings.data_path).is_some();
        let weights = normalize(&Vec::from_iter(sources.iter().map(|source| source.weight)));

        let cache = settings.cache_folder();
        let mut datasets = Vec::new();
        let mut index_ids = Vec::new();
        for (number, source) in sources.iter().enumerate() {
            ensure!(
                !is_weighted || source.paths.len() == 1,
                "in Megatron's order each weight needs one .bin file, and {} has {}",
                source.name.display(),
                source.paths.len()
            );
            let samples = match (is_weighted, source.paths.len()) {
                (true, _) => {
                    planned_samples.map(|all| ((all as f64 * weights[number]).ceil() * (1.0 + SURPLUS)).ceil() as u64)
                }
                (false, 1) => planned_samples,
                (false, _) => None,
            };
            for (part, path) in source.paths.iter().enumerate() {
                let Some(index) = &source.indices[part] else {
                    return Err(Error::invalid(format_args!(
                        "{} is no .bin file with an .idx file, which Megatron's order needs; change --sample-order",
                        path.display()
                    )));
                };
                let documents = Documents::open(index, &cache)?;
                index_ids.push(documents.id());
                let [train, validation] = cut(documents.count(), settings.split.unwrap_or([1.0, 0.0, 0.0]));
                let track = &mut position.files[position.sources[number].files[part]].tokens;
                let held_out = documents.tokens(validation);
                // No token is predicted from a document that is trained on.
                track.validation = (held_out.end.min(held_out.start + 1)..held_out.end).into();
                track.unused = Ranges::from(held_out.start..track.len).without(&track.validation);

                let request = shuffled::Request { documents: &documents, train, samples, seq_length, seed };
                let shuffled = Shuffled::open(&request, &source.contents[part], &cache);
                datasets.push(Dataset {
                    source: number,
                    part,
                    shuffled: shuffled.map_err(|error| error.context(path.display()))?,
                });
            }
        }
        let contents = Vec::from_iter(sources.iter().map(|source| &source.contents));
        let id = digest(&(contents, index_ids, &weights, is_weighted, seq_length, seed));
        position.megatron = Some(MegatronPosition { planned_samples, id });

        let sizes = Vec::from_iter(datasets.iter().map(|dataset| dataset.shuffled.samples() as f64));
        // Megatron normalises given weights twice, and the last bits decide ties.
        let blend = GreedyBlend::new(normalize(if is_weighted { &weights } else { &sizes }));
        Ok(Self { datasets, blend })
    }

    /// The source and the part of the sample at this position of the run, and the stretches of tokens that it consists
    /// of. Past the samples that were planned, a dataset starts again.
    pub fn sample(&self, position: u64) -> (usize, usize, Vec<Range<u64>>) {
        let (dataset, taken) = self.blend.dataset_of(position);
        let Dataset { source, part, shuffled } = &self.datasets[dataset];
        (*source, *part, shuffled.sample(taken % shuffled.samples()))
    }
}

/// The documents for training and for validation.
fn cut(documents: u64, shares: [f64; 3]) -> [Range<u64>; 2] {
    let shares = normalize(&shares);
    let edge = |share: f64| ((share * documents as f64).round_ties_even() as u64).min(documents);
    [0..edge(shares[0]), edge(shares[0])..edge(shares[0] + shares[1])]
}
