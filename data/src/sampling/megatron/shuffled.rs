//! One dataset's samples: its epochs' documents are shuffled, laid end to end and cut, and the cuts are shuffled again.
//!
//! The order lies in a file of the cache, which all ranks of a node map. It has 64-bit words:
//!
//! | words | hold |
//! |---|---|
//! | 1 | D, the documents of all epochs |
//! | D | where each starts in the token file |
//! | D | where each ends, when all are laid end to end |
//! | the rest | the number of each sample among the cuts |

use std::io::{BufWriter, Write};
use std::ops::Range;
use std::path::Path;

use flatshard_base::{Error, IoContext, Result, ensure};
use memmap2::Mmap;
use rand_mt::Mt;

use crate::claim::{Claim, Outcome};
use crate::formats::megatron::Documents;
use crate::formats::tokens;
use crate::hashes::digest;

/// A last epoch of which less is needed is shuffled on its own, so that it crowds out none of the others' samples.
const MOSTLY_USED: f64 = 0.8;
/// Of the documents or the samples of all epochs.
const MOST_ENTRIES: u64 = 1 << 33;

pub(super) struct Request<'a> {
    pub documents: &'a Documents,
    pub train: Range<u64>,
    /// At least so many; `None` for one epoch.
    pub samples: Option<u64>,
    pub seq_length: u64,
    pub seed: u32,
}

#[derive(Debug)]
pub(super) struct Shuffled {
    file: Mmap,
    seq_length: u64,
}

/// How much is shuffled, and how much of that comes first.
struct Sizes {
    documents: [u64; 2],
    samples: [u64; 2],
}

impl Request<'_> {
    fn sizes(&self) -> Result<Sizes> {
        let per_epoch = self.train.end - self.train.start;
        let tokens = self.documents.tokens(self.train.clone());
        let tokens = tokens.end - tokens.start;
        ensure!(tokens > 1, "--split leaves nothing of it to train on");
        let wanted = self.samples.unwrap_or(0);
        let epochs = wanted.saturating_mul(self.seq_length).saturating_add(1).div_ceil(tokens);
        ensure!(
            epochs.saturating_mul(per_epoch).max(wanted) <= MOST_ENTRIES,
            "{wanted} samples take {epochs} epochs of its {per_epoch} documents, and the limit is 2³³ samples or documents"
        );
        let samples_in = |epochs: u64| (epochs * tokens).saturating_sub(1) / self.seq_length;
        ensure!(samples_in(epochs) > 0, "its {tokens} tokens to train on are less than one sample");
        let is_last_apart = epochs > 1 && wanted - samples_in(epochs - 1) < (MOSTLY_USED * samples_in(1) as f64) as u64;
        let first = epochs - u64::from(is_last_apart);
        Ok(Sizes {
            documents: [epochs * per_epoch, first * per_epoch],
            samples: [samples_in(epochs), samples_in(first)],
        })
    }

    fn write(&self, sizes: &Sizes, out: &mut impl Write) -> Result<()> {
        let mut put = |word: u64| out.write_all(&word.to_ne_bytes()).map_err(Error::invalid);
        let mut random = Mt::new(self.seed);
        let mut shuffled = |[all, first]: [u64; 2]| {
            let mut order = Vec::new();
            order.try_reserve_exact(all as usize).map_err(|_| Error::invalid("its order does not fit the memory"))?;
            order.extend(0..all);
            let (first, last) = order.split_at_mut(first as usize);
            shuffle(first, &mut random);
            shuffle(last, &mut random);
            Ok::<_, Error>(order)
        };
        let order = shuffled(sizes.documents)?;
        let tokens_of = |&entry: &u64| {
            let document = self.train.start + entry % (self.train.end - self.train.start);
            self.documents.tokens(document..document + 1)
        };
        put(order.len() as u64)?;
        order.iter().try_for_each(|entry| put(tokens_of(entry).start))?;
        let mut end = 0;
        for entry in &order {
            let tokens = tokens_of(entry);
            end += tokens.end - tokens.start;
            put(end)?;
        }
        drop(order);
        shuffled(sizes.samples)?.into_iter().try_for_each(put)
    }
}

/// `numpy.random.RandomState.shuffle`.
fn shuffle(items: &mut [u64], random: &mut Mt) {
    for last in (1..items.len() as u64).rev() {
        let mask = u64::MAX >> last.leading_zeros();
        let other = loop {
            let mut bits = u64::from(random.next_u32());
            if last > u32::MAX.into() {
                bits = bits << 32 | u64::from(random.next_u32());
            }
            if bits & mask <= last {
                break bits & mask;
            }
        };
        items.swap(last as usize, other as usize);
    }
}

impl Shuffled {
    /// From the `cache`, after making it if need be. `content` tells the token file from any other.
    pub fn open(request: &Request, content: &str, cache: &Path) -> Result<Self> {
        let Request { documents, train, seq_length, seed, .. } = request;
        let sizes = request.sizes()?;
        let id = digest(&(content, documents.id(), train, sizes.documents, sizes.samples, seq_length, seed));
        let path = cache.join(format!("order-{id}"));
        let bytes = 8 * (1 + 2 * sizes.documents[0] + sizes.samples[0]);
        let find = || tokens::map(&path).ok().filter(|file| file.len() as u64 == bytes);
        let with_file = |file| Self { file, seq_length: *seq_length };
        if let Some(file) = find() {
            return Ok(with_file(file));
        }

        std::fs::create_dir_all(cache)
            .to("create the folder", cache)
            .map_err(|error| error.context("--data-cache-path"))?;
        let _claim = match Claim::take(&path.with_extension("claim"), "shuffling the data", find) {
            Outcome::Done(file) => return Ok(with_file(file)),
            Outcome::Mine(claim) => claim,
        };
        let mut options = tempfile::Builder::new();
        let shared = std::os::unix::fs::PermissionsExt::from_mode(0o666);
        let mut partial = options.permissions(shared).tempfile_in(cache).to("write to", cache)?;
        let mut out = BufWriter::new(partial.as_file_mut());
        request.write(&sizes, &mut out).map_err(|error| error.context(path.display()))?;
        out.into_inner().map_err(std::io::Error::from).and_then(|file| file.sync_all()).to("write", &path)?;
        partial.persist(&path).map_err(|failure| failure.error).to("write", &path)?;
        tokens::map(&path).map(with_file)
    }

    /// The three tables of its file.
    fn tables(&self) -> [&[u64]; 3] {
        let words: &[u64] = bytemuck::cast_slice(&self.file);
        let (starts, rest) = words[1..].split_at(words[0] as usize);
        let (ends, cuts) = rest.split_at(starts.len());
        [starts, ends, cuts]
    }

    pub fn samples(&self) -> u64 {
        self.tables()[2].len() as u64
    }

    /// The stretches of the token file that make a sample, with the token after its last input.
    pub fn sample(&self, index: u64) -> Vec<Range<u64>> {
        let [starts, ends, cuts] = self.tables();
        let first = cuts[index as usize] * self.seq_length;
        let end = first + self.seq_length + 1;
        let mut stretches = Vec::new();
        let mut at = first;
        let mut document = ends.partition_point(|&end| end <= first);
        while at < end {
            let before = document.checked_sub(1).map_or(0, |previous| ends[previous]);
            let until = ends[document].min(end);
            stretches.extend((at < until).then(|| starts[document] + at - before..starts[document] + until - before));
            at = until;
            document += 1;
        }
        stretches
    }
}
