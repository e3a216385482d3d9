//! The headings of `--help` for flags that do not stand under their struct's own.

/// Where the ranks run, and how many there are.
pub const RANKS: &str = "Devices and ranks";
pub(super) const VALIDATION: &str = "Validation";
pub(super) const REGULARISATION: &str = "Freezing, dropout, router losses and seed";
pub(super) const OPTIMIZER: &str = "Optimizer";
pub(super) const RESUMING: &str = "Stopping and resuming";
pub(super) const PRECISION: &str = "Precision and determinism";
pub(super) const MEMORY: &str = "Fitting in memory";
pub(super) const BENCHMARKS: &str = "Benchmarks";

/// The data crate has these flags among its own, and knows nothing of evaluations.
pub(super) fn move_validation_data(arg: clap::Arg) -> clap::Arg {
    if ["split", "valid_data_path"].contains(&arg.get_id().as_str()) { arg.help_heading(VALIDATION) } else { arg }
}
