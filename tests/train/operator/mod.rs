//! An operator makes random moves, and after each the run must be what `model` expects.

mod model;
mod observe;

use std::collections::BTreeSet;

use fastrand::Rng;
use model::{FILE_TOKENS, LENGTHS, Settings, State, source_of};

use crate::support::{Folder, column, outcome, running, signal, token_file};

const MAX_FILES: u16 = 6;
const FIXED_FLAGS: &str = "--model model.json --optimizer sgd --sgd-momentum 0 --weight-decay 0 --split 75,25 \
                           --lr-decay-style constant --train-iters 1000000 --save-interval 1";

#[derive(Clone, Copy, Debug)]
enum Move {
    /// The whole command, with no `--load`.
    Rerun,
    RerunWithAChange,
    RerunWithAFlagLeftOut,
    /// `--load`, with some of the flags.
    Resume,
    ResumeWithAChange,
    GoBack,
    AddFile,
    EditFile,
    CopyFolder,
}

const MOVES: [Move; 11] = [
    Move::Rerun,
    Move::RerunWithAChange,
    Move::RerunWithAFlagLeftOut,
    Move::Resume,
    Move::ResumeWithAChange,
    Move::ResumeWithAChange,
    Move::ResumeWithAChange,
    Move::GoBack,
    Move::AddFile,
    Move::EditFile,
    Move::CopyFolder,
];

#[derive(Clone, Copy, Debug, PartialEq)]
enum End {
    AfterSteps(usize),
    Signal(i32),
    SignalAfterASecondJob,
    Kill,
}

const ENDS: [End; 7] = [
    End::AfterSteps(1),
    End::AfterSteps(2),
    End::AfterSteps(4),
    End::Signal(libc::SIGHUP),
    End::Signal(libc::SIGUSR1),
    End::SignalAfterASecondJob,
    End::Kill,
];

struct Operator {
    random: Rng,
    folder: Folder,
    /// The run's folder.
    run: String,
    files: u16,
    /// The live line: its state before the first step, and after each.
    line: Vec<State>,
    /// The manifest of every checkpoint that there has been. It holds the checksums of all the rest.
    manifests: BTreeSet<Vec<u8>>,
}

impl Operator {
    fn start(seed: u64) -> Self {
        let settings = Settings { batch_size: 3, length: 4, weights: [1, 1], lr: 0.1, files: 2 };
        let mut operator = Self {
            random: Rng::with_seed(seed),
            folder: Folder::new(),
            run: "run".to_owned(),
            files: 0,
            line: vec![State::before_first_step(settings)],
            manifests: BTreeSet::new(),
        };
        operator.folder.write("model.json", observe::MODEL);
        operator.add_file();
        operator.add_file();
        operator.train_until(End::AfterSteps(2), &whole_command(settings), settings, None);
        operator
    }

    fn make(&mut self, chosen: Move) {
        let newest = self.line.last().unwrap().clone();
        let same = Settings { files: self.files, ..newest.settings };
        match chosen {
            Move::Rerun => self.rerun(same),
            Move::RerunWithAChange => {
                let changed = self.change(same);
                self.rerun(changed);
            }
            Move::RerunWithAFlagLeftOut => {
                let flags = whole_command(same).replace(&format!("--lr {}", same.lr), "");
                self.expect_refusal(&flags, "another run");
            }
            Move::Resume | Move::ResumeWithAChange => {
                let settings = if matches!(chosen, Move::Resume) { same } else { self.change(same) };
                let given = self.flags_over(newest.settings, settings);
                self.train(&format!("--load {} {given}", self.run), settings, newest.went_back_to);
            }
            Move::GoBack => self.go_back(),
            Move::AddFile => self.add_file(),
            Move::EditFile => {
                let file = self.random.u16(0..newest.settings.files);
                self.folder.write(&path_of(file), token_file(tokens_of(file).rev()));
                self.expect_refusal(&format!("--load {}", self.run), "is edited");
                self.folder.write(&path_of(file), token_file(tokens_of(file)));
            }
            Move::CopyFolder => {
                let copy = format!("{}-copy", self.run);
                self.folder.copy(&self.folder.path(&self.run), &copy);
                self.run = copy;
            }
        }
    }

    fn rerun(&mut self, settings: Settings) {
        let newest = self.line.last().unwrap();
        match settings == newest.settings {
            true => self.train(&whole_command(settings), settings, newest.went_back_to),
            false => self.expect_refusal(&whole_command(settings), "another run"),
        }
    }

    fn go_back(&mut self) {
        let step = self.random.usize(1..self.line.len());
        let saved = self.line[step].settings;
        let settings = self.change(Settings { files: self.files, ..saved });
        let given = self.flags_over(saved, settings);
        let flags = format!("--load {}/step-{step:08} {given}", self.run);
        let newest = self.line.last().unwrap();
        let is_requeue =
            newest.went_back_to == Some(step) && Settings { files: self.files, ..newest.settings } == settings;
        if !is_requeue {
            self.line.truncate(step + 1);
        }
        self.train(&flags, settings, Some(step));
        if self.random.bool() {
            self.train(&flags, settings, Some(step));
        }
    }

    fn add_file(&mut self) {
        if self.files < MAX_FILES {
            self.folder.write(&path_of(self.files), token_file(tokens_of(self.files)));
            self.files += 1;
        }
    }

    /// It may choose the value that there is.
    fn change(&mut self, settings: Settings) -> Settings {
        let random = &mut self.random;
        match random.u8(0..4) {
            0 => Settings { batch_size: random.usize(1..8), ..settings },
            1 => Settings { length: random.choice(LENGTHS).unwrap(), ..settings },
            2 => Settings { weights: random.choice([[1, 1], [3, 1], [1, 2]]).unwrap(), ..settings },
            _ => Settings { lr: random.choice([0.05, 0.1, 0.2]).unwrap(), ..settings },
        }
    }

    /// The flags that differ from the saved ones, and some of the others.
    fn flags_over(&mut self, saved: Settings, settings: Settings) -> String {
        let pairs = flags_of(settings).into_iter().zip(flags_of(saved));
        let given = pairs.filter(|(flag, saved)| flag != saved || self.random.bool());
        Vec::from_iter(given.map(|(flag, _)| flag)).join(" ")
    }

    fn words(&mut self, flags: &str) -> String {
        let ranks = self.random.usize(1..=2);
        format!("train {flags} --save {} --metrics metrics --threads 1 --nproc-per-node {ranks}", self.run)
    }

    fn expect_refusal(&mut self, flags: &str, cause: &str) {
        let words = self.words(&format!("{flags} --exit-interval 1"));
        println!("refused: {words}");
        let error = self.folder.refusal(&words);
        assert!(error.contains(cause), "{error}");
    }

    fn train(&mut self, flags: &str, settings: Settings, went_back_to: Option<usize>) {
        let end = self.random.choice(ENDS).unwrap();
        self.train_until(end, flags, settings, went_back_to);
    }

    /// Runs a job that must go on from the end of `line`, and adds its steps to that.
    fn train_until(&mut self, end: End, flags: &str, settings: Settings, went_back_to: Option<usize>) {
        let done = self.line.len() - 1;
        let words = self.words(flags);
        println!("after step {done}, until {end:?}: {words}");
        let notes = self.run_job(&words, end, done);
        assert!(done == 0 || notes.contains(&format!("resuming after step {done},")), "{notes}");

        let saved = self.folder.steps(&self.run);
        assert_eq!(saved, Vec::from_iter(1..=saved.len() as u64));
        let logged = column(&self.folder.path("metrics"), "step").len();
        match end {
            End::AfterSteps(steps) => assert_eq!([saved.len(), logged], [done + steps; 2]),
            // One save may be on its way while the next step is logged.
            End::Kill => assert!(saved.len() >= done && saved.len() + 2 >= logged),
            _ => assert!(saved.len() > done && saved.len() == logged),
        }
        for step in done + 1..=saved.len() {
            let mut state = self.line[step - 1].after(settings, &observe::targets(&self.folder, &self.run, step));
            state.went_back_to = went_back_to;
            self.line.push(state);
        }
        self.check_metrics();
        self.check_that_no_checkpoint_is_lost();
    }

    /// Returns the job's stderr.
    fn run_job(&self, words: &str, end: End, done: usize) -> String {
        let sent = match end {
            End::AfterSteps(steps) => return self.folder.run(&format!("{words} --exit-interval {}", done + steps)),
            End::Signal(signal) => signal,
            End::SignalAfterASecondJob => libc::SIGTERM,
            End::Kill => libc::SIGKILL,
        };
        let has_rival = end == End::SignalAfterASecondJob;
        let own_words = if has_rival { &words.replace("--nproc-per-node 2", "--nproc-per-node 1") } else { words };
        let (job, _) = running(&mut self.folder.command(own_words));
        if has_rival {
            // It stands still meanwhile, as each of its steps takes time to check.
            signal(&job, libc::SIGSTOP);
            let second = self.folder.command(words).output().unwrap();
            signal(&job, libc::SIGCONT);
            assert!(String::from_utf8_lossy(&second.stderr).contains("another live run"), "{second:?}");
        }
        signal(&job, sent);
        let (status, notes) = outcome(job);
        assert_eq!(status, (end != End::Kill).then_some(128 + sent), "{notes}");
        notes
    }

    fn check_metrics(&self) {
        let [steps, samples, rates] = ["step", "samples", "lr"].map(|key| column(&self.folder.path("metrics"), key));
        for (step, state) in self.line.iter().enumerate().skip(1) {
            let got = [steps[step - 1], samples[step - 1], rates[step - 1]];
            assert_eq!(got, [step as f64, state.samples as f64, state.settings.lr]);
        }
    }

    fn check_that_no_checkpoint_is_lost(&mut self) {
        let is_manifest = |name: &str| name.contains("/step-") && name.ends_with("manifest.json");
        let files = self.folder.contents(&self.run).into_iter();
        let manifests: BTreeSet<_> = files.filter(|(name, _)| is_manifest(name)).map(|(_, bytes)| bytes).collect();
        assert!(manifests.is_superset(&self.manifests));
        self.manifests = manifests;
    }
}

fn path_of(file: u16) -> String {
    format!("source-{}/{file}.npy", source_of(file))
}

fn tokens_of(file: u16) -> std::ops::Range<u16> {
    file * FILE_TOKENS..(file + 1) * FILE_TOKENS
}

fn flags_of(settings: Settings) -> [String; 4] {
    [
        format!("--global-batch-size {}", settings.batch_size),
        format!("--seq-length {}", settings.length),
        format!("--data-path {} source-0 {} source-1", settings.weights[0], settings.weights[1]),
        format!("--lr {}", settings.lr),
    ]
}

fn whole_command(settings: Settings) -> String {
    format!("{FIXED_FLAGS} {}", flags_of(settings).join(" "))
}

/// `FLATSHARD_TEST_SCALE=10` makes it 40 operators.
#[test]
fn whatever_an_operator_does_the_run_is_what_the_model_expects() {
    let mut epochs_ended = 0;
    for seed in 0..4 * crate::support::test_scale() {
        println!("seed {seed}");
        let mut operator = Operator::start(seed);
        let mut moves = [MOVES, MOVES].concat();
        operator.random.shuffle(&mut moves);
        moves.into_iter().for_each(|chosen| operator.make(chosen));
        epochs_ended += operator.line.last().unwrap().epochs_ended;
    }
    assert!(epochs_ended >= 8, "the runs are too short to show that no sample is lost");
}
