//! Hands file descriptors to the other members of a group, and to nobody else.
//!
//! Each member listens on a socket of its node that has a random name and no file. The names, and a token for each,
//! travel through the job's own exchange. Any process of the node may connect to such a socket, so a member takes
//! descriptors only with its token, and both ends check that the other belongs to the same user.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use flatshard_kernels::{Error, ErrorKind, Result};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage, SendFlags,
};
use serde::{Deserialize, Serialize};

use super::unreachable;
use crate::World;
use crate::control::message::{decode, encode};
use crate::error::system_error;
use crate::exchange::WorldExchange;
use crate::identity::random_token;
use crate::open_files::allow_open_files;

/// A member's memory, and its flags.
pub(super) type Descriptors = [OwnedFd; 2];

#[derive(Clone, Serialize, Deserialize)]
struct Address {
    name: String,
    token: String,
}

/// Returns each member's descriptors, and `None` for this one's. All ranks of the world call it together.
pub(super) fn exchange(world: &World, members: &[usize], own: [BorrowedFd; 2]) -> Result<Vec<Option<Descriptors>>> {
    // Two for each member, and rank 0's connections.
    let has_room = allow_open_files("the peer transport", 2 * members.len() + world.size() + 8);
    let (listener, address) = world.all_or_error("the sockets of peers", has_room.and_then(|()| listen()))?;
    let team = members[0] as u128;
    let addresses: Vec<(usize, Address)> =
        world.reduce_in_team("the start of the peer transport", team, &address, |all| all)?;
    let rank_table = &world.control().rank_table;
    let sent = addresses.iter().filter(|(rank, _)| *rank != world.rank()).try_for_each(|(rank, theirs)| {
        send(theirs, world.rank(), own).map_err(|cause| {
            let why = format_args!("it is in another container or belongs to another user: {cause}");
            unreachable(&rank_table.get(*rank), why)
        })
    });
    // After this, all that a member has sent is waiting to be read, so no stranger can hold the others up.
    world.all_or_error("the handover of memory", sent)?;

    let received = receive_all(&listener, &address).map_err(|cause| system_error("receive shared memory", cause));
    let mut received = world.all_or_error("the receipt of memory", received)?;
    let of_member = |&member: &usize| {
        let found = received.iter().position(|(sender, _)| *sender == member).map(|at| received.swap_remove(at).1);
        if found.is_none() && member != world.rank() {
            let message = format!("the memory of {} did not arrive; raise `ulimit -n`", rank_table.get(member));
            return Err(Error::new(ErrorKind::Io, message));
        }
        Ok(found)
    };
    world.all_or_error("the count of received memory", members.iter().map(of_member).collect())
}

fn listen() -> Result<(UnixListener, Address)> {
    let address = Address { name: format!("flatshard-{}", random_token()?), token: random_token()? };
    let listener = SocketAddr::from_abstract_name(&address.name).and_then(|name| UnixListener::bind_addr(&name));
    Ok((listener.map_err(|cause| system_error("open a local socket", cause))?, address))
}

fn is_same_user(socket: &UnixStream) -> io::Result<bool> {
    Ok(rustix::net::sockopt::socket_peercred(socket)?.uid == rustix::process::geteuid())
}

fn send(to: &Address, own_rank: usize, descriptors: [BorrowedFd; 2]) -> io::Result<()> {
    let socket = UnixStream::connect_addr(&SocketAddr::from_abstract_name(&to.name)?)?;
    if !is_same_user(&socket)? {
        return Err(io::ErrorKind::PermissionDenied.into());
    }
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    control.push(SendAncillaryMessage::ScmRights(&descriptors));
    let message = encode(&(&to.token, own_rank));
    rustix::net::sendmsg(&socket, &[IoSlice::new(&message)], &mut control, SendFlags::NOSIGNAL)?;
    Ok(())
}

/// What has been sent with the right token, each with its sender's rank.
fn receive_all(listener: &UnixListener, own: &Address) -> io::Result<Vec<(usize, Descriptors)>> {
    listener.set_nonblocking(true)?;
    let mut received = Vec::new();
    loop {
        match listener.accept() {
            Ok((socket, _)) => received.extend(receive(&socket, own)),
            Err(cause) if cause.kind() == io::ErrorKind::WouldBlock => return Ok(received),
            Err(cause) => return Err(cause),
        }
    }
}

fn receive(socket: &UnixStream, own: &Address) -> Option<(usize, Descriptors)> {
    let mut message = [0; 64];
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(2))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::DONTWAIT | RecvFlags::CMSG_CLOEXEC;
    let len =
        rustix::net::recvmsg(socket.as_fd(), &mut [IoSliceMut::new(&mut message)], &mut control, flags).ok()?.bytes;
    let (token, rank): (String, usize) = decode(&message[..len]).ok()?;
    let RecvAncillaryMessage::ScmRights(descriptors) = control.drain().next()? else { return None };
    let descriptors = Vec::from_iter(descriptors).try_into().ok()?;
    (token == own.token && is_same_user(socket).ok()?).then_some((rank, descriptors))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_sender_with_the_token_is_heard_and_a_silent_one_holds_nothing_up() {
        let (listener, address) = listen().unwrap();
        let file = tempfile::tempfile().unwrap();
        let _silent = UnixStream::connect_addr(&listener.local_addr().unwrap()).unwrap();
        let without_token = Address { token: random_token().unwrap(), ..address.clone() };
        send(&without_token, 1, [file.as_fd(); 2]).unwrap();
        send(&address, 2, [file.as_fd(); 2]).unwrap();
        let senders = Vec::from_iter(receive_all(&listener, &address).unwrap().into_iter().map(|(rank, _)| rank));
        assert_eq!(senders, [2]);
    }
}
