//! What a run refuses before its first step, although its flags parse and its files open.

use std::path::PathBuf;

use flatshard_data::would_find;
use flatshard_kernels::{Error, Result, ensure};

use super::pending::{PendingSetup, Weights};
use super::setup::Setup;
use crate::settings::{ObjectiveKind, Settings};

impl PendingSetup<'_> {
    /// All that can be checked before the data is tokenised.
    pub fn check_can_train(&self) -> Result<()> {
        let settings = &self.job.settings;
        ensure!(
            settings.engine.pretend_world.is_none() || !settings.saves(),
            "a pretended world cannot save a checkpoint, as the other ranks' shards do not exist; leave out \
             --pretend-world, or give --no-save in place of the flags that save"
        );
        self.check_has_data()?;
        self.check_logs_are_no_data()?;
        self.check_objective()?;
        self.check_base_model_stays()?;
        self.check_adapter_trains()
    }

    /// Refuses to train a user's model on the built-in text.
    pub fn check_has_data(&self) -> Result<()> {
        let Settings { data, model, .. } = &self.job.settings;
        match &self.weights {
            _ if data.is_given() || model.model.is_none() => Ok(()),
            Weights::Model(_) => Err(Error::invalid("--model needs data: give --data-path, or --mock-data")),
            Weights::Pretrained(checkpoint) | Weights::Resumed(checkpoint) => Err(Error::invalid(format_args!(
                "{} names no data for this run: give --data-path, or --mock-data",
                checkpoint.path().display()
            ))),
        }
    }

    /// Refuses a log that the run's next start would train on. A run's folder is never searched for data.
    fn check_logs_are_no_data(&self) -> Result<()> {
        let Settings { checkpoint, data, logging, objective, .. } = &self.job.settings;
        let is_in_save = |log: &PathBuf| checkpoint.save.as_ref().is_some_and(|save| log.starts_with(save));
        let logs =
            [("--metrics", &logging.metrics), ("--trace", &logging.trace), ("--completions", &objective.completions)];
        for (flag, log) in logs {
            let Some(log) = log.as_ref().filter(|log| !is_in_save(log)) else { continue };
            ensure!(
                !would_find(&data.data_path, log) && !would_find(&data.valid_data_path, log),
                "{} lies in a folder of data, and would be read as data; give {flag} a file elsewhere",
                log.display()
            );
        }
        Ok(())
    }

    /// Refuses to go on with a run under another objective, whose samples and reference would be others.
    fn check_objective(&self) -> Result<()> {
        if let Some(checkpoint) = self.resumed_from() {
            let saved =
                checkpoint.record()?.flags.get("--objective").map_or("sft".to_owned(), |values| values.join(" "));
            ensure!(
                saved == self.job.objective().name(),
                "{} holds a run with --objective {saved}. Leave that flag out to go on with it, or start a new one from its \
                 weights with --pretrained-checkpoint",
                checkpoint.path().display()
            );
        }
        self.job.check_objective_learns()
    }

    /// Refuses a base model or a reference that will vanish.
    fn check_base_model_stays(&self) -> Result<()> {
        let need =
            if self.job.lora.is_some() { "adapters need their base model" } else { "the run needs its reference" };
        if let Weights::Pretrained(base) = self.weights
            && (self.job.lora.is_some() || self.job.has_reference())
            && self.job.settings.saves()
            && base.adapter_config()?.is_none()
        {
            let path = base.path().display();
            ensure!(
                !base.is_temporary(),
                "{need} for good, and a later save of its run will remove {path}; give --model \
                 its `flatshard checkpoint export` instead"
            );
            tracing::info!("the run's checkpoints will need {path}, so keep it");
        }
        Ok(())
    }

    /// Refuses to train adapters otherwise than their config says.
    fn check_adapter_trains(&self) -> Result<()> {
        let dropout = self.job.settings.lora.open_adapter()?.map_or(0.0, |adapter| adapter.dropout());
        ensure!(
            dropout == 0.0 || self.job.objective() != ObjectiveKind::Sft,
            "--adapter has a lora_dropout of {dropout}, which flatshard does not apply; to train without, set it to 0 in \
             adapter_config.json"
        );
        Ok(())
    }
}

impl Setup {
    /// Refuses flags that need validation data where there is none.
    pub fn check_evaluation(&self) -> Result<()> {
        let Settings { data, logging, checkpoint, .. } = &self.job.settings;
        let remedy = match data.split {
            Some(_) => "--split holds out nothing, so raise its second share",
            None => "give --split or --valid-data-path",
        };
        let has_data = self.data.validation.is_some();
        ensure!(
            has_data || logging.eval_interval.is_none() || logging.eval_iters == 0,
            "--eval-interval needs data: {remedy}"
        );
        ensure!(has_data || checkpoint.keep_best.is_none(), "--keep-best needs a validation loss: {remedy}");
        // A resume cannot unset a saved --keep-best, and may still turn evaluation off.
        ensure!(
            logging.eval_iters > 0 || checkpoint.keep_best.is_none() || !self.job.settings.is_given("--keep-best"),
            "--keep-best needs a validation loss, and --eval-iters 0 turns evaluation off"
        );
        Ok(())
    }
}
