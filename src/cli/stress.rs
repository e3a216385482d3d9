//! `flatshard stress`: random models, meshes, options and delays against the unsharded reference.

use std::process::ExitCode;
use std::time::Instant;

use flatshard_fsdp::testing::{Sizes, Stress};
use flatshard_kernels::{Device, Error, Result};
use flatshard_trainer::settings::DeviceChoice;
use indicatif::ProgressBar;

use super::output::say;

#[derive(clap::Args)]
pub(super) struct Args {
    /// How many random cases to run
    #[arg(long, default_value_t = 300, value_parser = clap::value_parser!(u64).range(1..))]
    cases: u64,
    /// Picks other cases
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// Whose streams to test; ranks are threads, and share the first GPU
    #[arg(long, default_value = "auto")]
    device: DeviceChoice,
    /// The size of the models [default: mixed on a GPU, small on a CPU]
    #[arg(long)]
    sizes: Option<SizesArg>,
    /// Run only the case that a failure printed
    #[arg(long, value_name = "TOKEN", conflicts_with_all = ["cases", "seed", "sizes"])]
    replay: Option<String>,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum SizesArg {
    /// Odd shapes with sides under 40
    Small,
    /// Matrices large enough for the Hopper matmul
    Large,
    /// Every tenth case is large
    Mixed,
}

pub(super) fn run(args: Args) -> Result<ExitCode> {
    let on_gpu = args.device.gpus()? > 0;
    let open = || if on_gpu { Device::cuda(0) } else { Ok(Device::cpu_with_threads(1)) };
    let device = open()?;
    let stress = Stress::new(args.cases).seed(args.seed);
    let stress = match args.sizes {
        Some(SizesArg::Small) => stress.sizes(Sizes::Small),
        Some(SizesArg::Large) => stress.sizes(Sizes::Large),
        Some(SizesArg::Mixed) => stress.sizes(Sizes::Mixed),
        None => stress,
    };
    if let Some(token) = &args.replay {
        let case = stress.replay(token)?;
        say(format!("{case:?}").trim_end());
        case.run(open)?;
        say(format_args!("passed on {device}; a race may need several tries to show again"));
        return Ok(ExitCode::SUCCESS);
    }

    let bar = ProgressBar::new(args.cases);
    let begun = Instant::now();
    let outcome = stress.run(open, |passed| bar.set_position(passed));
    bar.finish_and_clear();
    outcome.map_err(|failure| {
        let error = failure.error();
        let case = failure.case();
        let token = failure.token();
        let device = if on_gpu { "cuda" } else { "cpu" };
        let replay = format!("flatshard stress --device {device} --replay {token}");
        Error::new(error.kind(), format_args!("{error}\nin this case:\n{case:?}replay it with: {replay}"))
    })?;
    let cases = flatshard_data::progress::counted(args.cases, "case");
    say(format_args!("{cases} from seed {} passed on {device} in {:.1?}", args.seed, begun.elapsed()));
    Ok(ExitCode::SUCCESS)
}
