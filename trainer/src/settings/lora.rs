//! Flags about adapters.

use std::path::PathBuf;

use flatshard_checkpoints::hf::{Adapter, Lora};
use flatshard_kernels::{Result, ensure};

use super::values::{count, positive, switch};

/// Low-rank adapters on a frozen model.
#[derive(Clone, Debug, clap::Args)]
#[command(next_help_heading = "LoRA", mut_arg("lora_use_rslora", switch))]
pub struct LoraSettings {
    /// Freeze the model, and train adapters of this rank on it
    #[arg(long, alias = "lora-r", value_name = "RANK", value_parser = count)]
    pub lora_rank: Option<usize>,

    /// An adapter's output is multiplied by this over the rank [default: the rank]
    #[arg(long, value_name = "ALPHA", value_parser = positive)]
    pub lora_alpha: Option<f64>,

    /// The linear layers that get an adapter, such as q_proj v_proj [default: all of the blocks]
    #[arg(long, alias = "lora-target-modules", value_name = "NAME", num_args = 1.., value_delimiter = ',')]
    pub lora_targets: Vec<String>,

    /// Modules that train whole beside the adapters, such as embed_tokens lm_head
    #[arg(long, value_name = "NAME", num_args = 1.., value_delimiter = ',')]
    pub lora_modules_to_save: Vec<String>,

    /// Divide alpha by the rank's square root instead
    #[arg(long)]
    pub lora_use_rslora: bool,

    /// Start from the adapters of this PEFT folder, with its settings
    #[arg(long, value_name = "DIR", conflicts_with_all = [
        "lora_rank", "lora_alpha", "lora_targets", "lora_modules_to_save", "lora_use_rslora",
    ])]
    pub adapter: Option<PathBuf>,
}

impl LoraSettings {
    /// The folder of `--adapter`.
    pub(crate) fn open_adapter(&self) -> Result<Option<Adapter>> {
        self.adapter.as_ref().map(Adapter::open).transpose().map_err(|error| error.context("--adapter"))
    }

    /// The adapters that the flags ask for.
    pub(crate) fn lora(&self) -> Result<Option<Lora>> {
        let Some(rank) = self.lora_rank else {
            let has_names = !self.lora_targets.is_empty() || !self.lora_modules_to_save.is_empty();
            ensure!(
                !has_names && self.lora_alpha.is_none() && !self.lora_use_rslora,
                "the --lora flags need --lora-rank, such as 16"
            );
            return Ok(self.open_adapter()?.map(|adapter| adapter.lora().clone()));
        };
        let means_all = self.lora_targets == ["all-linear"];
        let lora = Lora::new(rank)
            .alpha(self.lora_alpha.unwrap_or(rank as f64))
            .use_rslora(self.lora_use_rslora)
            .targets(self.lora_targets.iter().filter(|_| !means_all))
            .modules_to_save(&self.lora_modules_to_save);
        Ok(Some(lora))
    }
}
