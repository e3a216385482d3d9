//! Reads the settings of rotary position embeddings, as Transformers 4 and 5 spell them.

use flatshard_kernels::{Error, Result, ensure};
use flatshard_layers::{RopeConfig, RopeScaling};
use serde_json::json;

use crate::fields::{Fields, required};

/// Where a config holds one RoPE's settings, and what else they depend on.
#[derive(Clone, Copy)]
pub(crate) struct RopeReader<'a> {
    pub config: Fields<'a>,
    /// Transformers 5: the table that holds everything.
    pub parameters: Option<Fields<'a>>,
    /// Transformers 4: the table of the scaling.
    pub scaling: Option<Fields<'a>>,
    /// Transformers 4: the key of the base.
    pub theta_key: &'static str,
    pub default_theta: f64,
    pub head_dim: usize,
    /// Whether the family's attention honours `partial_rotary_factor`.
    pub may_be_partial: bool,
}

impl<'a> RopeReader<'a> {
    /// The places that most families use.
    pub fn new(config: Fields<'a>, head_dim: usize) -> Result<Self> {
        Ok(Self {
            config,
            parameters: config.object("rope_parameters")?,
            scaling: config.object("rope_scaling")?,
            theta_key: "rope_theta",
            default_theta: 10_000.0,
            head_dim,
            may_be_partial: false,
        })
    }

    pub fn read(self) -> Result<RopeConfig> {
        let rotary_dim = self.rotary_dim()?;
        let read_scaling = |table: Option<Fields>, key: &str| {
            table.map(|table| self.read_scaling(table, rotary_dim)).transpose().map_err(|error| error.context(key))
        };
        let old = read_scaling(self.scaling, "rope_scaling")?;
        let new = read_scaling(self.parameters, "rope_parameters")?;
        if let (Some(old), Some(new)) = (&old, &new) {
            ensure!(
                old == new,
                "rope_scaling and rope_parameters disagree; put the scaling that you want into rope_parameters, with its \
                 kind as rope_type, keep the rope_theta there, and remove rope_scaling"
            );
        }
        let scaling = new.or(old).unwrap_or(RopeScaling::None);
        Ok(RopeConfig::new(self.theta()?, rotary_dim).scaling(scaling))
    }

    /// A number of the table that counts.
    fn in_table(self, key: &str) -> Result<Option<f64>> {
        self.parameters.or(self.scaling).map_or(Ok(None), |table| table.optional_positive(key))
    }

    fn theta(self) -> Result<f64> {
        let key = self.theta_key;
        let old = self.config.optional_positive(key)?;
        let new = self.in_table("rope_theta")?;
        if let (Some(old), Some(new)) = (old, new) {
            ensure!(old == new, "{key} is {old}, but {new} in rope_parameters; remove the wrong one");
        }
        Ok(new.or(old).unwrap_or(self.default_theta))
    }

    fn rotary_dim(self) -> Result<usize> {
        const KEY: &str = "partial_rotary_factor";
        if !self.may_be_partial {
            for table in [Some(self.config), self.parameters, self.scaling].into_iter().flatten() {
                table.allow_only(KEY, &[json!(1.0)])?;
            }
        }
        let share = self.in_table(KEY)?.or(self.config.optional_positive(KEY)?).unwrap_or(1.0);
        ensure!(share <= 1.0, "{KEY} must be at most 1, not {share}");
        let rotary_dim = (self.head_dim as f64 * share) as usize;
        let what = if share == 1.0 { "head_dim" } else { "head_dim × partial_rotary_factor" };
        ensure!(rotary_dim > 0 && rotary_dim.is_multiple_of(2), "RoPE needs an even {what}, not {rotary_dim}");
        Ok(rotary_dim)
    }

    fn read_scaling(self, table: Fields, rotary_dim: usize) -> Result<RopeScaling> {
        let rope_type = table.text("rope_type")?;
        let old_type = table.text("type")?;
        // Transformers would go by `rope_type`, and so leave a scaling off that was pasted in from a model card.
        if let (Some("default"), Some(old_type)) = (rope_type, old_type) {
            ensure!(
                old_type == "default",
                "type is {old_type:?}, but rope_type is \"default\"; set both to the one that you want"
            );
        }
        match rope_type.or(old_type) {
            None | Some("default") => Ok(RopeScaling::None),
            Some("linear") => Ok(RopeScaling::Linear { factor: table.positive("factor")? }),
            Some("llama3") => self.llama3(table),
            // Phi-3's first configs called LongRoPE "su" and "yarn".
            Some("yarn") if table.get("long_factor").is_none() => self.yarn(table),
            Some("longrope" | "su" | "yarn") => self.long_rope(table, rotary_dim),
            Some(other) => Err(Error::invalid(format_args!(
                "rope_type {other:?} is not supported, only default, linear, llama3, yarn and longrope"
            ))),
        }
    }

    /// The context length before it was extended. As in Transformers, the config's own setting comes first.
    fn original_length(self, table: Fields) -> Result<usize> {
        const KEY: &str = "original_max_position_embeddings";
        match self.config.optional_size(KEY)?.or(table.optional_size(KEY)?) {
            Some(length) => Ok(length),
            None => self.config.size("max_position_embeddings"),
        }
    }

    /// How many times longer the context is now.
    fn factor(self, table: Fields) -> Result<f64> {
        match table.optional_positive("factor")? {
            Some(factor) => Ok(factor),
            None => Ok(self.config.size("max_position_embeddings")? as f64 / self.original_length(table)? as f64),
        }
    }

    fn llama3(self, table: Fields) -> Result<RopeScaling> {
        let low = table.positive("low_freq_factor")?;
        let high = table.positive("high_freq_factor")?;
        ensure!(low < high, "low_freq_factor ({low}) must be below high_freq_factor ({high})");
        Ok(RopeScaling::Llama3 {
            factor: table.positive("factor")?,
            low_freq_factor: low,
            high_freq_factor: high,
            original_length: self.original_length(table)?,
        })
    }

    fn yarn(self, table: Fields) -> Result<RopeScaling> {
        ensure!(self.theta()? > 1.0, "YaRN needs a rope_theta above 1");
        // Transformers reads a zero in these as their absence.
        let nonzero = |key| -> Result<Option<f64>> { Ok(table.optional_number(key)?.filter(|&value| value != 0.0)) };
        let factor = self.factor(table)?;
        let growth = |mscale: f64| 1.0 + 0.1 * mscale * factor.max(1.0).ln();
        let implied_attention_factor = match (nonzero("mscale")?, nonzero("mscale_all_dim")?) {
            (Some(mscale), Some(all_dim)) => growth(mscale) / growth(all_dim),
            _ => growth(1.0),
        };
        Ok(RopeScaling::Yarn {
            factor,
            beta_fast: nonzero("beta_fast")?.unwrap_or(32.0),
            beta_slow: nonzero("beta_slow")?.unwrap_or(1.0),
            truncate: table.optional_switch("truncate")?.unwrap_or(true),
            attention_factor: table.optional_positive("attention_factor")?.unwrap_or(implied_attention_factor),
            original_length: self.original_length(table)?,
        })
    }

    fn long_rope(self, table: Fields, rotary_dim: usize) -> Result<RopeScaling> {
        let factors = |key| {
            let positive = |entry: &serde_json::Value| entry.as_f64().filter(|&factor| factor > 0.0);
            required(key, table.list(key, (rotary_dim / 2, "frequencies"), positive)?)
        };
        let original_length = self.original_length(table)?;
        ensure!(original_length > 1, "original_max_position_embeddings must be above 1");
        let implied_attention_factor = (1.0 + self.factor(table)?.max(1.0).ln() / (original_length as f64).ln()).sqrt();
        Ok(RopeScaling::LongRope {
            short_factor: factors("short_factor")?,
            long_factor: factors("long_factor")?,
            attention_factor: table.optional_positive("attention_factor")?.unwrap_or(implied_attention_factor),
            original_length,
        })
    }
}
