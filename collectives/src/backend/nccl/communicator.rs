//! One NCCL communicator.

use std::ffi::c_int;
use std::sync::Arc;
use std::time::Duration;

use flatshard_kernels::cuda::Context;
use flatshard_kernels::cuda::driver::Handle;
use flatshard_kernels::{Error, ErrorKind, Result};

use super::guarded::Guarded;
use super::sys::{Api, IN_PROGRESS, SUM, UniqueId, wire_type};
use crate::collective::{Call, Collective};

/// A call that has not returned this long after a failure waits inside NCCL for a rank that is gone. Only an abort
/// releases it, but that frees the communicator under it, which can crash. So it is the last resort against a hang, and
/// comes well after `World::run` has ended the process.
const STUCK: Duration = Duration::from_secs(5);

pub(crate) struct Communicator {
    api: &'static Api,
    context: Arc<Context>,
    pub(super) members: Vec<usize>,
    handle: Guarded<Handle>,
}

impl Communicator {
    /// Blocks until every member has called it.
    pub(super) fn new(
        api: &'static Api,
        context: Arc<Context>,
        id: UniqueId,
        members: Vec<usize>,
        index: usize,
    ) -> Result<Self> {
        let mut handle = Handle::NULL;
        context.enter()?;
        // SAFETY: the pointer is to a live handle, and the GPU's context is current.
        let code = unsafe { (api.ncclCommInitRank)(&mut handle, members.len() as c_int, id, index as c_int) };
        api.check("connecting the ranks", complete(api, handle, code))?;
        Ok(Self { api, context, members, handle: Guarded::new(handle) })
    }

    /// Queues a collective on a `CUstream` of this GPU. The first of its kind blocks while the members connect.
    pub(super) fn launch(&self, stream: Handle, call: &Call) -> Result<()> {
        let launched = self.handle.call(|comm| self.launch_in(comm, stream, call));
        launched.unwrap_or_else(|| Err(Error::new(ErrorKind::Peer, "the job has ended")))
    }

    fn launch_in(&self, comm: Handle, stream: Handle, call: &Call) -> Result<()> {
        self.context.enter()?;
        let api = self.api;
        let send = call.send.view().address();
        let recv = call.recv.view().address();
        let (dtype, size) = wire_type(call.dtype());
        let part = call.part_bytes();
        // SAFETY: the communicator is alive, `Call::new` has checked the buffers against these counts, and GPU memory
        // is not freed while work on it is queued.
        let code = unsafe {
            match call.kind {
                Collective::AllGather => (api.ncclAllGather)(send, recv, part / size, dtype, comm, stream),
                Collective::ReduceScatter => (api.ncclReduceScatter)(send, recv, part / size, dtype, SUM, comm, stream),
                Collective::AllReduce => {
                    (api.ncclAllReduce)(send, recv, call.whole_bytes() / size, dtype, SUM, comm, stream)
                }
                Collective::AllToAll => {
                    api.check(&call.label, (api.ncclGroupStart)())?;
                    let mut code = 0;
                    for peer in 0..call.members {
                        let sent = call.sent_part(call.index, peer);
                        let received = call.received_part(peer);
                        let from = send + sent.start as u64;
                        let to = recv + received.start as u64;
                        let peer = peer as c_int;
                        if !sent.is_empty() {
                            code = code.max((api.ncclSend)(from, sent.len() / size, dtype, peer, comm, stream));
                        }
                        if !received.is_empty() {
                            code = code.max((api.ncclRecv)(to, received.len() / size, dtype, peer, comm, stream));
                        }
                    }
                    // The group is closed even after an error, or it would swallow this thread's later calls.
                    let ended = (api.ncclGroupEnd)();
                    if [0, IN_PROGRESS].contains(&code) { ended } else { code }
                }
            }
        };
        api.check(&call.label, complete(api, comm, code))
    }

    /// Whether NCCL's own threads have met an error, such as a broken connection.
    pub(super) fn check(&self, doing: &str) -> Result<()> {
        let mut state = 0;
        // SAFETY: the communicator is alive, and the pointer is to a live integer.
        let code = self.handle.try_call(|comm| unsafe { (self.api.ncclCommGetAsyncError)(comm, &mut state) });
        self.api.check(doing, code.unwrap_or(0))?;
        self.api.check(doing, if state == IN_PROGRESS { 0 } else { state })
    }

    /// Makes its kernels return at once, with garbage in their buffers, and frees it.
    pub(super) fn abort(&self) {
        self.end(self.api.ncclCommAbort);
    }

    /// Sends what is still on its way, and frees it. Every collective must have finished.
    pub(super) fn destroy(&self) {
        self.end(self.api.ncclCommDestroy);
    }

    fn end(&self, how: unsafe extern "C" fn(Handle) -> c_int) {
        self.handle.end(STUCK, |comm| {
            if self.context.enter().is_ok() {
                // SAFETY: the communicator is alive, this is its only end, and no call is inside it unless it is stuck.
                unsafe { how(comm) };
            }
        });
    }
}

/// The outcome of a call that returned `code`. Under `NCCL_COMM_BLOCKING=0`, calls return before they have one.
fn complete(api: &Api, comm: Handle, mut code: c_int) -> c_int {
    while code == IN_PROGRESS {
        std::thread::yield_now();
        // SAFETY: the communicator is alive, and the pointer is to a live integer.
        match unsafe { (api.ncclCommGetAsyncError)(comm, &mut code) } {
            0 => {}
            failure => return failure,
        }
    }
    code
}
