//! Which ranks are on one GPU, and the ways of handing out GPUs that NCCL cannot work with.

use std::io::Write;
use std::sync::Once;

use easy_ext::ext;
use flatshard_kernels::internal::DeviceInternals;
use flatshard_kernels::{Device, Error, Result, cuda, ensure};

use crate::World;
use crate::environment::Variables;
use crate::exchange::WorldExchange;
use crate::tuning::{HOST_ID, SHARE_GPUS};

/// Finding out which ranks share a device.
#[ext(WorldDevices)]
pub impl World {
    /// How many ranks compute on this rank's GPU; 1 on a CPU. Processes may share one only where that is meant: it
    /// turns NVLink off for all, and is more often the sign of a GPU that has dropped out. Collective.
    fn ranks_on_device(&self, device: &Device) -> Result<usize> {
        let uuid = device.context().map(|context| context.uuid()).transpose()?.map(u128::from_le_bytes);
        let rank_table = &self.control().rank_table;
        let team = uuid.unwrap_or(self.rank() as u128);
        let (count, pair) = self.reduce_in_team("the choice of GPUs", team, &(), |team| {
            let pair =
                team.get(1).map(|second| format!("{} and {}", rank_table.get(team[0].0), rank_table.get(second.0)));
            (team.len(), pair)
        })?;
        if let Some(pair) = pair
            && !self.has_thread_ranks()
        {
            check_sharing(Variables::PROCESS, &pair, cuda::gpu_count()?, self.local_size())?;
            if self.rank() == 0 {
                static NOTE: Once = Once::new();
                let note = format!(
                    "{count} ranks share a GPU, so NCCL sends through sockets: the results are right, but slow"
                );
                NOTE.call_once(|| drop(writeln!(std::io::stderr(), "note: {note}")));
            }
        }
        Ok(count)
    }
}

fn check_sharing(vars: Variables, pair: &str, gpus: usize, ranks: usize) -> Result<()> {
    ensure!(
        vars.is_on(SHARE_GPUS),
        "{pair} are on one GPU: their node has {ranks} ranks, which see {gpus} of its GPUs. Check `nvidia-smi` and \
         CUDA_VISIBLE_DEVICES, or start fewer ranks. To share GPUs for a test, set {SHARE_GPUS}=1"
    );
    vars.text(HOST_ID).map(drop).ok_or_else(|| {
        Error::invalid(format_args!(
            "{pair} are on one GPU, which NCCL allows only if each has an {HOST_ID} of its own. Set that, or set \
             {SHARE_GPUS} before making the `World`"
        ))
    })
}

/// What follows an error of NCCL's own.
pub(crate) fn advice_on_nccl_errors(world: &World, device: &Device) -> &'static str {
    let name = device.context().map_or("", |context| context.name());
    advice(Variables::PROCESS, name, cuda::gpu_count().unwrap_or(0), world.local_size())
}

fn advice(vars: Variables, gpu_name: &str, gpus: usize, ranks_on_node: usize) -> &'static str {
    if gpu_name.contains("MIG") {
        "NCCL does not join MIG slices: run one rank, or ask for whole GPUs"
    } else if gpus < ranks_on_node && !vars.is_on(SHARE_GPUS) {
        "each rank sees only its own GPU, so NCCL may not reach the node's others: give srun --gpus-per-node in place \
         of --gpus-per-task, and do not set CUDA_VISIBLE_DEVICES for each rank"
    } else {
        "NCCL_DEBUG=WARN shows more. A container needs --ipc=host and --ulimit memlock=-1, and several nodes may need \
         NCCL_SOCKET_IFNAME"
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn set(names: &'static [&str]) -> impl Fn(&str) -> Option<String> {
        move |name| names.contains(&name).then(|| "1".to_owned())
    }

    #[test]
    fn a_node_that_lacks_a_gpu_is_refused_unless_sharing_is_asked_for() {
        let check = |names| check_sharing(Variables(&set(names)), "ranks 0 and 7", 7, 8).map_err(|e| e.to_string());
        for names in [&[][..], &[HOST_ID]] {
            assert!(check(names).unwrap_err().contains("8 ranks, which see 7 of its GPUs"));
        }
        assert!(check(&[SHARE_GPUS]).unwrap_err().contains("an NCCL_HOSTID of its own"));
        assert_eq!(check(&[SHARE_GPUS, HOST_ID]), Ok(()));
    }

    #[test]
    fn an_error_of_nccl_names_the_setting_that_is_likely_behind_it() {
        let unset = Variables(&|_| None);
        assert!(advice(unset, "NVIDIA H100 80GB HBM3 MIG 1g.10gb", 1, 2).contains("whole GPUs"));
        assert!(advice(unset, "NVIDIA H100", 1, 8).contains("--gpus-per-node"));
        assert!(advice(unset, "NVIDIA H100", 8, 8).contains("NCCL_DEBUG"));
    }
}
