//! Measures the control plane: the bytes and the time of the two exchanges that each training step makes.
//!
//! `flatshard launch --nproc-per-node 640 target/release/examples/control`
//!
//! Bytes are all that crosses loopback meanwhile, with TCP's headers and the heartbeats, so the machine must be idle.

use std::fs;
use std::process::ExitCode;
use std::time::Instant;

use flatshard_collectives::World;
use flatshard_kernels::{Error, Result};

const STEPS: u32 = 200;

fn loopback_bytes() -> Result<f64> {
    let devices = fs::read_to_string("/proc/net/dev").map_err(Error::invalid)?;
    let received =
        devices.lines().find_map(|line| line.trim().strip_prefix("lo:")?.split_whitespace().next()?.parse().ok());
    received.ok_or_else(|| Error::invalid("/proc/net/dev does not list loopback"))
}

fn main() -> ExitCode {
    World::run(None, |world| {
        world.sum([0.0])?;
        let bytes_before = loopback_bytes()?;
        let begun = Instant::now();
        for _ in 0..2 * STEPS {
            world.sum([1.0, 2.0])?;
        }
        let millis = (begun.elapsed() / STEPS).as_secs_f64() * 1e3;
        let bytes = (loopback_bytes()? - bytes_before) / f64::from(STEPS);
        if world.rank() == 0 {
            let ranks = world.size() as f64;
            println!("{ranks} ranks: {bytes:.0} bytes and {millis:.2} ms a step");
            println!("for each rank: {:.0} bytes and {:.1} µs", bytes / ranks, millis * 1e3 / ranks);
        }
        Ok(())
    })
}
