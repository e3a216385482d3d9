//! From a saved position to the one that the current files and settings go on from.

use std::collections::{HashMap, HashSet};

use flatshard_base::{Result, ensure};

use super::config::SamplingConfig;
use super::position::{DataPosition, FilePosition, SourcePosition, Track};
use super::source::Source;
use super::split;
use crate::files;
use crate::inputs::whole_weights;

/// What a resume asks of the data.
pub(crate) struct Request<'a> {
    pub sources: &'a [Source],
    pub sampling: SamplingConfig,
    /// The shares of training and validation, if `--split` is given.
    pub split: Option<[f64; 2]>,
    /// How many samples the run has taken.
    pub samples: u64,
    pub allow_changed_data: bool,
}

impl DataPosition {
    /// Before a run has seen any file.
    pub(crate) fn empty(sampling: SamplingConfig, split: Option<[f64; 2]>) -> Self {
        let split = split.unwrap_or([1.0, 0.0]);
        Self { sampling, split, blend_start: 0, sources: Vec::new(), files: Vec::new(), megatron: None }
    }

    /// At the start of `sources`, of which nothing is held out.
    pub(crate) fn without_split(sources: &[Source], sampling: SamplingConfig) -> Result<Self> {
        let request = Request { sources, sampling, split: None, samples: 0, allow_changed_data: false };
        Self::empty(sampling, None).resumed(&request, &mut Vec::new())
    }

    /// The position in the requested data. Each change of files gets a line in `notes`.
    pub(crate) fn resumed(&self, request: &Request, notes: &mut Vec<String>) -> Result<Self> {
        ensure!(
            request.split.is_none_or(|split| split == self.split),
            "--split differs from the run's, so it would train on held-out data or validate on trained data; leave it \
             out, give --valid-data-path, or start a new run from these weights with --pretrained-checkpoint"
        );
        let mut next = Self { sampling: request.sampling, sources: Vec::new(), ..self.clone() };
        let weights = whole_weights(request.sources.iter().map(|source| source.weight));
        let mut known = KnownFiles::new(&self.files);
        let mut all_go_on = true;
        for (stream, (source, weight)) in (0..).zip(request.sources.iter().zip(weights)) {
            let files = next.place_files(source, &mut known);
            let is_same = |old: &&SourcePosition| old.files == files && old.encoding == source.encoding;
            let position = match self.sources.iter().find(is_same) {
                Some(old) if self.sampling == request.sampling => SourcePosition { weight, ..old.clone() },
                _ => {
                    all_go_on = false;
                    next.begin_source(source, files, weight, stream)
                }
            };
            next.sources.push(position);
        }

        let blend = |position: &Self| {
            Vec::from_iter(position.sources.iter().map(|source| (source.weight, source.files.clone())))
        };
        if !all_go_on || blend(self) != blend(&next) {
            next.blend_start = request.samples;
            for source in &mut next.sources {
                source.taken_at_blend_start = source.taken;
            }
        }
        if !self.sources.is_empty() {
            self.explain_changes(&next, request.allow_changed_data, notes)?;
        }
        Ok(next)
    }

    /// Whether a content that `earlier` did not know has taken the path of one that it did.
    pub(crate) fn has_edits_since(&self, earlier: &Self) -> bool {
        let paths: HashSet<&String> = earlier.files.iter().map(|file| &file.path).collect();
        self.files[earlier.files.len()..].iter().any(|file| paths.contains(&file.path))
    }

    /// Finds or adds the position of each of a source's files, and returns their numbers.
    fn place_files(&mut self, source: &Source, known: &mut KnownFiles) -> Vec<usize> {
        let mut positions = fresh_positions(source);
        let mut numbers = Vec::new();
        let mut is_new = Vec::new();
        for position in &mut positions {
            let (number, twin) = known.claim(position);
            match twin.filter(|&twin| twin < self.files.len()) {
                Some(twin) if twin == number => {
                    *position = FilePosition { path: position.path.clone(), ..self.files[number].clone() };
                }
                Some(twin) => position.hold_out_as(&self.files[twin]),
                None => {
                    if let Some(edited) = known.by_path.get(&position.path) {
                        position.hold_out_as(&self.files[*edited]);
                    }
                }
            }
            numbers.push(number);
            is_new.push(twin.is_none());
        }
        split::hold_out(source, &mut positions, &is_new, self.split, self.sampling.seq_length);

        // A file that a source lists twice holds out the same both times.
        let mut first_of_content = HashMap::new();
        self.files.resize(known.count, FilePosition::default());
        for (&number, mut position) in numbers.iter().zip(positions) {
            let first = *first_of_content.entry(identity(&position)).or_insert(number);
            if first != number {
                position.hold_out_as(&self.files[first]);
            }
            self.files[number] = position;
        }
        numbers
    }

    /// A source in a new order: first what its files have left of their epoch, and then whole epochs.
    fn begin_source(&mut self, source: &Source, files: Vec<usize>, weight: u64, stream: u64) -> SourcePosition {
        for &number in &files {
            let file = &mut self.files[number];
            file.tokens.done_at_change = file.tokens.done.clone();
            file.records.done_at_change = file.records.done.clone();
        }
        SourcePosition {
            weight,
            epoch: files.iter().map(|&number| self.files[number].epoch).max().unwrap_or(0),
            files,
            encoding: source.encoding.clone(),
            stream,
            uniform: false,
            taken_at_blend_start: 0,
            taken: 0,
        }
    }

    /// Files may be added, and a blend may drop a whole source. Any other file that is gone is changed data.
    fn explain_changes(&self, next: &Self, is_allowed: bool, notes: &mut Vec<String>) -> Result<()> {
        let in_use = |position: &Self| {
            HashSet::<usize>::from_iter(position.sources.iter().flat_map(|source| source.files.clone()))
        };
        let before = in_use(self);
        let now = in_use(next);
        let paths_now: HashSet<&String> = now.iter().map(|&number| &next.files[number].path).collect();

        let mut edited = Vec::new();
        let mut missing = Vec::new();
        let mut dropped = Vec::new();
        for source in &self.sources {
            let leaves_blend = source.files.iter().all(|file| !now.contains(file)) && !before.is_disjoint(&now);
            for path in source.files.iter().filter(|file| !now.contains(file)).map(|&file| &self.files[file].path) {
                match (paths_now.contains(path), leaves_blend) {
                    (true, _) => edited.push(path),
                    (false, true) => dropped.push(path),
                    (false, false) => missing.push(path),
                }
            }
        }
        for change in [describe(&edited, "edited"), describe(&missing, "gone from --data-path")].into_iter().flatten() {
            ensure!(
                is_allowed,
                "the run's data has changed: {change}. Restore it, or name a copy with --data-path, and give new records as \
                 a further file; or go on with --allow-changed-data, which reads an edited file from its start; or start \
                 a new run from these weights with --pretrained-checkpoint"
            );
            notes.push(change);
        }

        let all_now = next.sources.iter().flat_map(|source| &source.files);
        let added = all_now.filter(|file| !before.contains(file)).map(|&file| &next.files[file].path);
        let added: Vec<_> = added.filter(|path| !edited.contains(path)).collect();
        notes.extend(describe(&added, "added"));
        notes.extend(describe(&dropped, "left out"));
        Ok(())
    }
}

impl FilePosition {
    fn hold_out_as(&mut self, other: &Self) {
        for (own, other) in [(&mut self.tokens, &other.tokens), (&mut self.records, &other.records)] {
            own.validation = other.validation.relative_to(0..own.len);
            own.unused = other.unused.relative_to(0..own.len);
        }
    }
}

/// The positions of a source's files before anything is held out or done.
fn fresh_positions(source: &Source) -> Vec<FilePosition> {
    let fresh = |(path, content): (&std::path::PathBuf, &String)| FilePosition {
        path: files::absolute(path),
        content: content.clone(),
        ..FilePosition::default()
    };
    let mut positions: Vec<_> = source.paths.iter().zip(&source.contents).map(fresh).collect();
    for part in &source.parts {
        for extent in &part.extents {
            *positions[extent.file].track_mut(part) =
                Track { len: extent.units.end - extent.units.start, ..Track::default() };
        }
    }
    positions
}

/// A saved position fits a file only if both count its units alike.
type Identity = (String, u64, u64);

fn identity(file: &FilePosition) -> Identity {
    (file.content.clone(), file.tokens.len, file.records.len)
}

/// Gives out the numbers of file positions. A content that is listed n times has n of them.
struct KnownFiles {
    /// For each content, its positions, and how many of those are given out.
    by_content: HashMap<Identity, (Vec<usize>, usize)>,
    by_path: HashMap<String, usize>,
    count: usize,
}

impl KnownFiles {
    fn new(files: &[FilePosition]) -> Self {
        let mut known = Self { by_content: HashMap::new(), by_path: HashMap::new(), count: files.len() };
        for (number, file) in files.iter().enumerate() {
            known.by_content.entry(identity(file)).or_default().0.push(number);
            known.by_path.insert(file.path.clone(), number);
        }
        known
    }

    /// The file's number, and that of a position with its content: its own if it has one.
    fn claim(&mut self, file: &FilePosition) -> (usize, Option<usize>) {
        let (numbers, given) = self.by_content.entry(identity(file)).or_default();
        let twin = numbers.get(*given).or(numbers.first()).copied();
        if *given == numbers.len() {
            numbers.push(self.count);
            self.count += 1;
        }
        *given += 1;
        (numbers[*given - 1], twin)
    }
}

/// Says `what` these files are, if there are any.
fn describe(paths: &[&String], what: &str) -> Option<String> {
    match paths {
        [] => None,
        [only] => Some(format!("{only} is {what}")),
        [first, rest @ ..] => Some(format!("{first} and {} more files are {what}", rest.len())),
    }
}
