//! What an operator expects of a run: a list of steps, each of which takes tokens that its epoch has not had yet.

use std::collections::BTreeSet;

/// Token `index` of file `number` is `number * FILE_TOKENS + index`, so a token tells where it is from.
pub const FILE_TOKENS: u16 = 48;
/// `--split 75,25` holds out the rest, at each length that divides it.
const TRAINED_TOKENS: u16 = 36;
pub const LENGTHS: [usize; 4] = [2, 3, 4, 6];

/// Files go to the two sources in turn.
pub fn source_of(file: u16) -> usize {
    usize::from(file % 2)
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Settings {
    pub batch_size: usize,
    pub length: usize,
    pub weights: [usize; 2],
    pub lr: f64,
    /// How many files there are.
    pub files: u16,
}

/// A run after one of its steps.
#[derive(Clone, Debug)]
pub struct State {
    pub settings: Settings,
    /// The step that `--load` last went back to.
    pub went_back_to: Option<usize>,
    pub samples: usize,
    /// For each source, the targets that its epoch has not had yet.
    left: [BTreeSet<u16>; 2],
    /// For each source, its samples since the settings last changed.
    supplied: [usize; 2],
    pub epochs_ended: usize,
}

impl State {
    pub fn before_first_step(settings: Settings) -> Self {
        Self {
            settings: Settings { files: 0, ..settings },
            went_back_to: None,
            samples: 0,
            left: Default::default(),
            supplied: [0; 2],
            epochs_ended: 0,
        }
    }

    /// The state after a step with these samples' targets. It panics if the run must not take them.
    pub fn after(&self, settings: Settings, samples: &[Vec<u16>]) -> Self {
        let mut next = Self { settings, samples: self.samples + settings.batch_size, ..self.clone() };
        for added in self.settings.files..settings.files {
            next.left[source_of(added)].extend(targets_of(added));
        }
        if settings != self.settings {
            next.supplied = [0; 2];
        }
        assert_eq!(samples.len(), settings.batch_size);
        for targets in samples {
            next.take(targets);
        }
        next
    }

    fn take(&mut self, targets: &[u16]) {
        let file = targets[0] / FILE_TOKENS;
        let source = source_of(file);
        let left = &mut self.left[source];
        if left.is_empty() {
            left.extend((0..self.settings.files).filter(|&file| source_of(file) == source).flat_map(targets_of));
            self.epochs_ended += 1;
        }
        for target in targets {
            assert!(target % FILE_TOKENS < TRAINED_TOKENS, "token {target} is held out");
            assert!(left.remove(target), "token {target} comes twice before {left:?} have come once");
        }
        assert!(targets.len() <= self.settings.length);

        self.supplied[source] += 1;
        let [first, second] = self.settings.weights;
        let share = (self.supplied[0] + self.supplied[1]) as f64 * first as f64 / (first + second) as f64;
        assert!((self.supplied[0] as f64 - share).abs() <= 1.0, "{:?} is not the blend", self.supplied);
    }
}

/// A file's first token is no target.
fn targets_of(file: u16) -> impl Iterator<Item = u16> {
    (1..TRAINED_TOKENS).map(move |index| file * FILE_TOKENS + index)
}
