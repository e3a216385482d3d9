//! What must hold whatever the variables say. A seeded property test and the fuzzer both check it.

use super::nodelist::first_host;
use super::{Launcher, Variables};
use crate::rendezvous::Endpoint;

/// Reads the text as a node list, and its lines as the values of Slurm's and Open MPI's variables. Panics if that gives
/// a host name that is none, or a rank that cannot be.
pub fn fuzz_environment(text: &str) {
    if let Ok(host) = first_host(text) {
        assert!(!host.is_empty() && host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_.".contains(&byte)));
    }
    let slurm =
        "SLURM_PROCID SLURM_NTASKS SLURM_STEP_ID SLURM_STEP_NODELIST SLURM_LOCALID SLURM_STEP_NUM_NODES MASTER_PORT";
    let open_mpi =
        "OMPI_COMM_WORLD_RANK OMPI_COMM_WORLD_SIZE OMPI_MCA_orte_hnp_uri OMPI_COMM_WORLD_LOCAL_SIZE MASTER_ADDR";
    for names in [slurm, open_mpi] {
        let value =
            |name: &str| names.split(' ').zip(text.lines()).find(|(key, _)| *key == name).map(|(_, line)| line.into());
        let Ok(Some(launcher)) = Launcher::read(Variables(&value)) else { continue };
        assert!(launcher.rank < launcher.size && launcher.local_size <= Some(launcher.size));
        if let Ok(Endpoint::Direct { hosts, ports }) =
            launcher.rendezvous(Variables(&value)).map(|rendezvous| rendezvous.endpoint)
        {
            assert!(!hosts.is_empty() && !ports.is_empty() && !ports.contains(&0));
        }
    }
}
