//! Checking that the ranks of a new group can form one.

use std::collections::HashSet;

use flatshard_kernels::internal::DeviceInternals;
use flatshard_kernels::{Device, Error, Result};
use serde::{Deserialize, Serialize};
use xxhash_rust::xxh3::{xxh3_64, xxh3_128};

use crate::control::message::encode;
use crate::exchange::WorldExchange;
use crate::identity::RankTable;
use crate::{Chain, World};

type Uuid = [u8; 16];

#[derive(Serialize, Deserialize)]
enum GroupError {
    /// Only these ranks list the same members.
    Incomplete(Vec<usize>),
    Other(String),
}

pub(super) fn own_index(world: &World, members: &[usize]) -> Result<usize> {
    let rank = world.rank();
    let size = world.size();
    let are_distinct = members.iter().collect::<HashSet<_>>().len() == members.len();
    let exist = members.iter().all(|&member| member < size);
    if are_distinct
        && exist
        && let Some(index) = members.iter().position(|&member| member == rank)
    {
        return Ok(index);
    }
    let rule = format!("a group lists distinct ranks below {size}, with the caller's own ({rank}) among them");
    Err(Error::invalid(format_args!("{members:?} is no group: {rule}")))
}

/// Returns a number that stands for these members on these devices. All ranks of the world call it together.
pub(super) fn agree(world: &World, device: &Device, members: &[usize], chain: Chain) -> Result<u64> {
    let control = world.control();
    let gpu = device.context().map(|context| context.uuid()).transpose()?;
    let list = xxh3_128(&encode(&(members, chain)));
    let judged = world.reduce_in_team("the members of a group", list, &(list, members.len(), gpu), |team| {
        let (_, (_, size, _)) = team[0];
        if team.len() < size {
            return Err(GroupError::Incomplete(team.iter().map(|(rank, _)| *rank).collect()));
        }
        let devices: Vec<_> = team.iter().map(|&(rank, (_, _, gpu))| (rank, gpu)).collect();
        match devices.iter().find_map(|&other| conflict(&control.rank_table, devices[0], other)) {
            Some(problem) => Err(GroupError::Other(problem)),
            None => Ok(xxh3_64(&encode(&team))),
        }
    })?;
    judged.map_err(|error| {
        control.disagree(match error {
            GroupError::Other(problem) => problem,
            GroupError::Incomplete(present) => {
                let absent = members.iter().copied().find(|member| present.binary_search(member).is_err());
                format!(
                    "{} makes a group of the ranks {members:?}, but {} lists other members",
                    control.rank_table.get(control.rank),
                    control.rank_table.get(absent.unwrap_or_default())
                )
            }
        })
    })
}

fn conflict(rank_table: &RankTable, first: (usize, Option<Uuid>), second: (usize, Option<Uuid>)) -> Option<String> {
    let one = rank_table.get(first.0);
    let other = rank_table.get(second.0);
    let on_both = |gpu, cpu| format!("{gpu} runs on a GPU, but {cpu} on the CPU; give every rank the same --device");
    match (first.1, second.1) {
        (Some(_), None) => Some(on_both(one, other)),
        (None, Some(_)) => Some(on_both(other, one)),
        (Some(a), Some(b)) if a != b && one.process.is_none() => {
            Some(format!("{one} and {other} are threads on different GPUs; start a process for each GPU"))
        }
        (None, None) if one.machine() != other.machine() => Some(format!(
            "CPU ranks talk through shared memory, so they need one host, but {one} and {other} are on two; run on one \
             node, or on GPUs"
        )),
        _ => None,
    }
}
