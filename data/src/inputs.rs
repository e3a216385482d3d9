//! The files that a run's flags name, each known by its content.

use std::path::PathBuf;

use flatshard_base::Result;

use crate::formats::data_file::DataFile;
use crate::formats::paths::{self, Purpose, SourceFiles};
use crate::hashes::{Hashed, Hasher, digest};
use crate::settings::DataSettings;

/// One source's files, and their hashes in the same order.
#[derive(Clone, Debug)]
pub(crate) struct HashedSource {
    pub listing: SourceFiles,
    pub hashes: Vec<Hashed>,
}

/// What a run trains on.
#[derive(Clone, Debug)]
pub(crate) enum Training {
    Builtin,
    Mock,
    Files(Vec<HashedSource>),
}

/// A run's data, before any of it is tokenised.
#[derive(Clone, Debug)]
pub struct Inputs {
    pub(crate) train: Training,
    pub(crate) validation: Vec<HashedSource>,
}

impl Inputs {
    /// Lists and hashes the files. Collective.
    pub fn find(settings: &DataSettings, hasher: &mut Hasher) -> Result<Self> {
        let mut listings = paths::sources(&settings.data_path, Purpose::Training)?;
        let mut validation = paths::sources(&settings.valid_data_path, Purpose::Validation)?;
        let is_chosen = settings.split.is_some() || !validation.is_empty();
        for listing in listings.iter_mut().filter(|listing| !listing.validation.is_empty()) {
            let files = std::mem::take(&mut listing.validation);
            let fate = if is_chosen { "is not trained on" } else { "is the validation data" };
            tracing::info!(
                "the validation split of {}, such as {}, {fate}",
                listing.name.display(),
                files[0].path.display()
            );
            if !is_chosen {
                validation.push(SourceFiles { name: listing.name.clone(), files, validation: Vec::new(), ..*listing });
            }
        }

        let train = if settings.mock_data {
            Training::Mock
        } else if listings.is_empty() {
            Training::Builtin
        } else {
            Training::Files(hash_sources(listings, hasher)?)
        };
        Ok(Self { train, validation: hash_sources(validation, hasher)? })
    }

    /// Puts the validation files, if there are any, in the place of the others, and says whether there were.
    pub fn keep_only_validation(&mut self) -> bool {
        let has_any = !self.validation.is_empty();
        if has_any {
            self.train = Training::Files(std::mem::take(&mut self.validation));
        }
        has_any
    }

    /// Tells this training data and blend from any other, wherever its files lie.
    pub fn train_id(&self) -> String {
        match &self.train {
            Training::Builtin => "the built-in text".to_owned(),
            Training::Mock => "random tokens".to_owned(),
            Training::Files(sources) => id(sources),
        }
    }

    /// The same for `--valid-data-path`.
    pub fn validation_id(&self) -> Option<String> {
        (!self.validation.is_empty()).then(|| id(&self.validation))
    }
}

pub(crate) fn hash_sources(listings: Vec<SourceFiles>, hasher: &mut Hasher) -> Result<Vec<HashedSource>> {
    let paths: Vec<PathBuf> = listings.iter().flat_map(|listing| &listing.files).map(DataFile::content_path).collect();
    let mut hashes = hasher.hash(&paths)?.into_iter();
    let source =
        |listing: SourceFiles| HashedSource { hashes: hashes.by_ref().take(listing.files.len()).collect(), listing };
    Ok(listings.into_iter().map(source).collect())
}

fn id(sources: &[HashedSource]) -> String {
    let weights = whole_weights(sources.iter().map(|source| source.listing.weight));
    let hashes = sources.iter().map(|source| Vec::from_iter(source.hashes.iter().map(|file| &file.hash)));
    digest(&Vec::from_iter(weights.into_iter().zip(hashes)))
}

/// Weights as whole numbers, in which only their ratios count.
pub(crate) fn whole_weights(weights: impl Iterator<Item = f64> + Clone) -> Vec<u64> {
    let most = weights.clone().fold(0.0, f64::max);
    weights.map(|weight| ((weight / most * 1e12).round() as u64).max(1)).collect()
}
