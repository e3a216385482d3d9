//! CUDA graphs, which queue many kernels for the price of one.

use std::ffi::c_int;
use std::sync::Arc;

use super::driver::Handle;
use super::libraries::Library;
use super::{Context, CudaStream};
use crate::Result;

/// Other threads may go on calling the driver meanwhile.
const CAPTURE_RELAXED: c_int = 2;

crate::library_functions! {
    #[checked_against(cudarc::driver::sys)]
    struct Graphs {
        fn cuStreamBeginCapture_v2(Handle, c_int) -> c_int;
        fn cuStreamEndCapture(Handle, *mut Handle) -> c_int;
        fn cuGraphInstantiateWithFlags(*mut Handle, Handle, u64) -> c_int;
        fn cuGraphLaunch(Handle, Handle) -> c_int;
        fn cuGraphDestroy(Handle) -> c_int;
        fn cuGraphExecDestroy(Handle) -> c_int;
    }
}

/// Work that was recorded, with its addresses and arguments.
pub(crate) struct CudaGraph {
    context: Arc<Context>,
    handle: Handle,
}

impl CudaGraph {
    /// Records what `work` queues on the stream, and runs none of it.
    pub fn capture(stream: &CudaStream, work: impl FnOnce() -> Result<()>) -> Result<Self> {
        let context = stream.context();
        let graphs = Graphs::loaded_from(Library::Driver)?;
        let stream = Handle(stream.handle());
        let doing = "recording a CUDA graph";
        let mut graph = Handle::NULL;
        let mut handle = Handle::NULL;
        // SAFETY: the stream is alive, the pointers are to live handles, and the graph is destroyed once.
        unsafe {
            context.call(doing, |_| (graphs.cuStreamBeginCapture_v2)(stream, CAPTURE_RELAXED))?;
            let queued = work();
            context.call(doing, |_| (graphs.cuStreamEndCapture)(stream, &mut graph))?;
            let made = queued
                .and_then(|()| context.call(doing, |_| (graphs.cuGraphInstantiateWithFlags)(&mut handle, graph, 0)));
            context.call(doing, |_| (graphs.cuGraphDestroy)(graph))?;
            made?;
        }
        Ok(Self { context: context.clone(), handle })
    }

    /// # Safety
    /// All memory that the work touches must still be valid, and this stream's to use.
    pub unsafe fn launch(&self, stream: &CudaStream) -> Result<()> {
        let launch = Graphs::loaded_from(Library::Driver)?.cuGraphLaunch;
        // SAFETY: passed on to the caller.
        self.context.call("launching a CUDA graph", |_| unsafe { launch(self.handle, Handle(stream.handle())) })
    }
}

impl Drop for CudaGraph {
    fn drop(&mut self) {
        if let Ok(graphs) = Graphs::loaded_from(Library::Driver) {
            // SAFETY: the graph is ours, and the driver lets its launches finish.
            let _ = self.context.call("ending a CUDA graph", |_| unsafe { (graphs.cuGraphExecDestroy)(self.handle) });
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn constants_match_cudarc() {
        let relaxed = cudarc::driver::sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_RELAXED;
        assert_eq!(super::CAPTURE_RELAXED, relaxed as std::ffi::c_int);
    }
}
