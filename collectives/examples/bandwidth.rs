//! Times the CPU collectives between the processes of any launcher. `benches/gloo.py` times PyTorch's in the same way.
//!
//! `flatshard launch --nproc-per-node 2 target/release/examples/bandwidth`

use flatshard_collectives::internal::WorldGroups;
use std::process::ExitCode;
use std::time::Instant;

use flatshard_collectives::World;
use flatshard_kernels::{DType, Device, Result};

const REPEATS: usize = 31;

fn main() -> ExitCode {
    World::run(None, |world| {
        let device = Device::cpu_with_threads(1);
        let stream = device.stream();
        let size = world.size();
        let group = world.group(&device, &(0..size).collect::<Vec<_>>())?;
        for bytes in [16 << 10, 32 << 20] {
            let len = bytes / size_of::<f32>() / size;
            let part = device.tensor(&vec![1f32; len], 1, len)?;
            let whole = device.zeros(DType::F32, size, len)?;
            let time = |name: &str, collective: &dyn Fn() -> Result<()>| -> Result<()> {
                let mut times = Vec::new();
                for _ in 0..REPEATS {
                    let begun = Instant::now();
                    collective().and_then(|()| stream.synchronize())?;
                    times.push(begun.elapsed());
                }
                times.sort();
                if world.rank() == 0 {
                    println!("{name:14} {bytes:9} bytes {:9.3} ms", times[REPEATS / 2].as_secs_f64() * 1e3);
                }
                Ok(())
            };
            time("all-gather", &|| group.all_gather(stream, part.view(), whole.view(), "timing"))?;
            time("reduce-scatter", &|| group.reduce_scatter(stream, whole.view(), part.view(), "timing"))?;
            time("all-reduce", &|| group.all_reduce(stream, whole.view(), "timing"))?;
        }
        Ok(())
    })
}
