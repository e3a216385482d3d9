//! Opens a run's data at its position.

use std::sync::Arc;

use flatshard_base::{IoContext, Result, ensure};

use crate::batch::DocumentEnds;
use crate::cache::Cache;
use crate::formats::fields::RecordKind;
use crate::formats::paths::{self, Purpose};
use crate::hashes::{Hasher, digest};
use crate::inputs::{self, HashedSource, Inputs, Training};
use crate::model::{BUILTIN_TEXT, ModelFiles, TOKENIZER};
use crate::sampling::config::SamplingConfig;
use crate::sampling::dataset::Dataset;
use crate::sampling::first_release::CountedPosition;
use crate::sampling::megatron::MegatronOrder;
use crate::sampling::part::ReadOptions;
use crate::sampling::position::DataPosition;
use crate::sampling::resume::Request;
use crate::sampling::source::Source;
use crate::settings::{DataSettings, SampleOrder};
use crate::tokenizer::Tokenizer;

/// All but the files that decides a run's samples.
#[derive(Clone, Copy)]
pub struct DataOptions<'a> {
    /// The flags.
    pub settings: &'a DataSettings,
    /// What records are read as.
    pub kind: RecordKind,
    /// The tokenizer and the chat template.
    pub model: &'a ModelFiles,
    /// How many tokens the model has.
    pub vocab_size: usize,
    /// How many positions it was made for.
    pub max_positions: usize,
    /// Decides the order.
    pub seed: u64,
    /// The samples of the whole run, if they are known. Only Megatron's order depends on them.
    pub planned_samples: Option<u64>,
    /// Asked now and then while text is tokenised. Its error ends that.
    pub check: fn() -> Result<()>,
}

/// What a run trains on, and what it is judged on.
#[derive(Clone, Debug)]
pub struct Data {
    /// The training samples.
    pub train: Dataset,
    /// The validation samples, if there are any.
    pub validation: Option<Dataset>,
    /// The tokens in the longest sample that either can have.
    pub longest: usize,
    /// Those in the longest prompt, if the records are prompts.
    pub longest_prompt: usize,
    /// What each source holds, a line each.
    pub summary: Vec<String>,
    /// Tells the validation samples from any others.
    pub validation_id: String,
    /// How the files differ from those that the run had before.
    pub changes: Vec<String>,
    /// Whether any is read from its start again, because it was edited.
    pub has_edits: bool,
    /// The tokens that end its replies, and at which the model would not stop yet.
    pub new_stop_tokens: Vec<u32>,
}

/// Where a run is in its data.
#[derive(Clone, Copy)]
pub enum Start<'a> {
    /// At the start.
    Fresh,
    /// After this many samples.
    Saved(&'a DataPosition, u64),
    /// The same, in a checkpoint of version 0.1.0.
    Counted(&'a CountedPosition, u64),
    /// Where a new run would be after so many samples, which another program took.
    Imported(u64),
}

impl Start<'_> {
    /// How many samples the run has taken.
    pub fn samples(self) -> u64 {
        match self {
            Self::Fresh => 0,
            Self::Saved(_, samples) | Self::Counted(_, samples) | Self::Imported(samples) => samples,
        }
    }
}

impl Data {
    /// Opens the data that `settings` name, or the built-in text, as a new run of one rank would.
    pub fn open(options: DataOptions) -> Result<Self> {
        let inputs = Inputs::find(options.settings, &mut Hasher::alone(options.settings.cache_folder()))?;
        Self::open_at(Start::Fresh, &inputs, options)
    }

    /// Opens `inputs`, and tokenises what is not yet in the cache.
    pub fn open_at(start: Start, inputs: &Inputs, options: DataOptions) -> Result<Self> {
        let DataOptions { settings, kind, model, max_positions, seed, check, .. } = options;
        let seq_length = settings.seq_length(max_positions);
        let cache = Cache::new(settings.cache_folder(), model, settings, kind, check);
        let reading = reading(options, &cache)?;
        let sources = open_training(&inputs.train, &cache, options)?;
        let validation_sources = open_sources(&inputs.validation, &cache)?;
        let sampling = SamplingConfig {
            seq_length,
            keeps_whole: settings.seq_length.is_none(),
            // A batch size counts pairs or prompts, which lie end to end anyway.
            pack: settings.pack && kind == RecordKind::Text,
            shuffle: (!settings.no_shuffle).then_some(seed),
        };
        let mut longest = seq_length;
        let mut longest_prompt = 0;
        for source in sources.iter().chain(validation_sources.iter()) {
            source.check(sampling, reading.vocab_size)?;
            longest_prompt = longest_prompt.max(source.longest_prompt(sampling) as usize);
            if sampling.keeps_whole {
                longest = longest.max(source.longest_whole(max_positions)?);
            }
        }

        if let Some(end_token) = reading.end_token {
            check_documents_end(&Vec::from_iter(sources.iter().chain(validation_sources.iter())), end_token, model)?;
        }

        let Resumed { position, megatron, changes, has_edits } = resume(start, &sources, sampling, options)?;
        let validation_files = inputs.validation_id().unwrap_or_else(|| position.held_out_id());
        let validation_id = digest(&(validation_files, seq_length, sampling.keeps_whole, settings.pack, reading));
        let train = Dataset::training(sources.clone(), position, reading)?.in_order(megatron);
        let validation = if validation_sources.is_empty() {
            train.held_out()
        } else {
            let position = DataPosition::without_split(&validation_sources, sampling)?;
            Some(Dataset::training(validation_sources.clone(), position, reading)?.restarted())
        };

        let has_chats = sources.iter().any(|source| source.has_chats);
        if kind != RecordKind::Text && !has_chats && !settings.mock_data && model.chat_templates()?.is_some() {
            tracing::info!(
                "the prompts are plain text, although the model has a chat template; --data-columns instruction=FIELD \
                 makes a field the user's turn"
            );
        }
        let new_stop_tokens = if has_chats { cache.own_stop_tokens() } else { Vec::new() };
        let own_files = if matches!(inputs.train, Training::Files(_)) { &sources[..] } else { &[] };
        let for_validation = validation_sources.iter().map(|source| format!("{}, for validation", source.summary()));
        let summary = own_files.iter().map(Source::summary).chain(for_validation).collect();
        Ok(Self {
            train,
            validation,
            longest,
            longest_prompt,
            summary,
            validation_id,
            changes,
            has_edits,
            new_stop_tokens,
        })
    }
}

/// Where the training samples go on, and how that differs from where the run was.
struct Resumed {
    position: DataPosition,
    megatron: Option<MegatronOrder>,
    changes: Vec<String>,
    has_edits: bool,
}

fn resume(start: Start, sources: &Arc<[Source]>, sampling: SamplingConfig, options: DataOptions) -> Result<Resumed> {
    let settings = options.settings;
    let request = Request {
        sources,
        sampling,
        split: settings.shares(),
        samples: if matches!(start, Start::Imported(_)) { 0 } else { start.samples() },
        allow_changed_data: settings.allow_changed_data,
    };
    let mut changes = Vec::new();
    let earlier = match start {
        Start::Fresh | Start::Imported(_) => &DataPosition::empty(sampling, request.split),
        Start::Saved(position, _) => position,
        Start::Counted(counted, _) => &convert(counted, settings, sources, &request, &mut changes)?,
    };
    let mut position = earlier.resumed(&request, &mut changes)?;
    let megatron = match settings.sample_order {
        SampleOrder::Megatron => Some(MegatronOrder::new(sources, &mut position, options)?),
        SampleOrder::Flatshard => {
            position.megatron = None;
            None
        }
    };
    if request.samples > 0 && position.megatron != earlier.megatron {
        ensure!(
            request.allow_changed_data,
            "Megatron's order cannot tell what is done once --sample-order, the data, its weights, --seq-length or --seed \
             changes, so samples may come again; keep them as they were, or add --allow-changed-data"
        );
        changes.push("the order of samples is another, so some may come again".to_owned());
    }
    let has_edits = position.has_edits_since(earlier);
    Ok(Resumed { position, megatron, changes, has_edits })
}

/// Documents that are tokenised here are kept apart by default. Ready streams are read as Megatron reads them.
fn reading(options: DataOptions, cache: &Cache) -> Result<ReadOptions> {
    let DataOptions { settings, kind, model, vocab_size, .. } = options;
    let ends = |default: bool| DocumentEnds {
        reset_attention_mask: settings.reset_attention_mask.unwrap_or(default),
        reset_position_ids: settings.reset_position_ids.unwrap_or(default),
        eod_mask_loss: settings.eod_mask_loss,
    };
    let stream_ends = ends(false);
    let find_end_token = || cache.tokenizer()?.map_or_else(|| model.end_token_of_config(), Tokenizer::end_token);
    let end_token = (stream_ends != DocumentEnds::default()).then(find_end_token).transpose()?;
    let masks_padding = settings.sample_order == SampleOrder::Megatron;
    let pad_token = if masks_padding { cache.tokenizer()?.and_then(Tokenizer::distinct_pad_token) } else { None };
    Ok(ReadOptions { vocab_size, text_ends: ends(true), stream_ends, end_token, pad_token, kind })
}

/// With the wrong end token, the flags for the ends of documents would do nothing.
fn check_documents_end(sources: &[&Source], end_token: u32, model: &ModelFiles) -> Result<()> {
    let mut without_ends = Vec::new();
    for source in sources {
        if source.lacks_token(end_token)? {
            without_ends.push(source.name.display());
        }
    }
    let remedy = match model.text(TOKENIZER) {
        Some(_) => "name the data's own tokenizer with --tokenizer-model, or set eos_token in tokenizer_config.json",
        None => "name the data's own with eos_token_id in config.json or with --null-tokenizer-eod-id",
    };
    ensure!(
        without_ends.len() < sources.len(),
        "--reset-attention-mask, --reset-position-ids and --eod-mask-loss act at the model's end token, {end_token}, which \
         the start of the data does not have; {remedy}, or leave those flags out"
    );
    for name in without_ends {
        tracing::info!("the start of {name} lacks the end token, {end_token}, so it is read as one document");
    }
    Ok(())
}

fn open_training(training: &Training, cache: &Cache, options: DataOptions) -> Result<Arc<[Source]>> {
    let kind = options.kind;
    match training {
        Training::Mock => Ok(Arc::from([Source::mock(options.seed, kind)])),
        Training::Builtin => {
            ensure!(kind == RecordKind::Text, "this objective needs --data-path, with records of {}", kind.described());
            Ok(Arc::from([open_builtin(options.model)?]))
        }
        Training::Files(sources) => open_sources(sources, cache),
    }
}

fn open_sources(sources: &[HashedSource], cache: &Cache) -> Result<Arc<[Source]>> {
    sources.iter().map(|source| Source::open(source, cache)).collect()
}

/// Through a temporary folder, so that a first try leaves nothing behind.
fn open_builtin(model: &ModelFiles) -> Result<Source> {
    let folder = tempfile::tempdir().to("create", "a temporary folder".as_ref())?;
    let path = folder.path().join("built-in.txt");
    std::fs::write(&path, BUILTIN_TEXT).to("write", &path)?;
    let listings = paths::sources(&[path], Purpose::Training)?;
    let hashed = inputs::hash_sources(listings, &mut Hasher::alone(folder.path().to_owned()))?;
    let cache = Cache::new(folder.path().to_owned(), model, &DataSettings::default(), RecordKind::Text, || Ok(()));
    let source = Source::open(&hashed[0], &cache)?;
    Ok(Source { paths: vec!["the built-in text".into()], ..source })
}

fn convert(
    counted: &CountedPosition,
    settings: &DataSettings,
    sources: &Arc<[Source]>,
    request: &Request,
    changes: &mut Vec<String>,
) -> Result<DataPosition> {
    if let Some(position) = counted.convert(sources, request)? {
        return Ok(position);
    }
    let remedy = "version 0.1.0 did not save --data-path, --split, --pack and --json-key; resume once with those that \
                  the run had";
    ensure!(settings.is_given(), "this run needs its data: {remedy}");
    ensure!(
        request.allow_changed_data,
        "the run's data has changed, or a flag for it is missing: {remedy}. If the files did change, or hold \
         records that are marked as unwanted and are now left out, add --allow-changed-data, which reads all data from \
         its start"
    );
    changes.push("the data is read from its start, and what was held out before may now be trained on".to_owned());
    Ok(DataPosition::empty(request.sampling, request.split))
}
