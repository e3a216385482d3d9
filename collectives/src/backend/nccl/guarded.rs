//! A handle that one thread makes calls with, and that another may end. NCCL frees a communicator when it ends, and
//! does not wait for calls that are inside it.

use std::time::Duration;

use parking_lot::Mutex;

pub(super) struct Guarded<H> {
    /// `None` from the start of its end.
    handle: Mutex<Option<H>>,
    /// Held through each call.
    in_use: Mutex<()>,
    /// Held through the end.
    ending: Mutex<()>,
}

impl<H: Copy> Guarded<H> {
    pub(super) fn new(handle: H) -> Self {
        Self { handle: Mutex::new(Some(handle)), in_use: Mutex::new(()), ending: Mutex::new(()) }
    }

    /// `None` once the end has begun.
    pub(super) fn call<T>(&self, call: impl FnOnce(H) -> T) -> Option<T> {
        let _in_use = self.in_use.lock();
        self.handle().map(call)
    }

    /// As [`call`](Self::call), and also `None` if another is under way.
    pub(super) fn try_call<T>(&self, call: impl FnOnce(H) -> T) -> Option<T> {
        let _in_use = self.in_use.try_lock()?;
        self.handle().map(call)
    }

    /// Refuses new calls, waits up to `patience` for one that is under way, and runs `end`. If another thread came
    /// first, it waits for that one's `end` instead, so that the process cannot exit in the middle of it.
    pub(super) fn end(&self, patience: Duration, end: impl FnOnce(H)) {
        let _ending = self.ending.lock();
        let Some(handle) = self.handle.lock().take() else { return };
        drop(self.in_use.try_lock_for(patience));
        end(handle);
    }

    fn handle(&self) -> Option<H> {
        *self.handle.lock()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{Barrier, mpsc};
    use std::thread;

    use super::*;

    const LONG: Duration = Duration::from_secs(60);
    /// Ample time for a thread that wrongly does not wait to get ahead.
    const PAUSE: Duration = Duration::from_millis(100);

    #[test]
    fn the_end_waits_for_a_call_and_a_second_end_for_the_first() {
        let guarded = Guarded::new(7);
        let log = Mutex::new(Vec::new());
        let inside = Barrier::new(2);
        let slowly = |what| {
            inside.wait();
            thread::sleep(PAUSE);
            log.lock().push(what);
        };
        thread::scope(|scope| {
            scope.spawn(|| guarded.call(|_| slowly("call")));
            inside.wait();
            assert_eq!(guarded.try_call(drop), None);
            scope.spawn(|| {
                guarded.end(LONG, |_| {
                    log.lock().push("end begins");
                    slowly("end");
                });
            });
            inside.wait();
            assert_eq!(guarded.call(drop), None);
            guarded.end(LONG, |_| panic!("ended twice"));
            assert_eq!(*log.lock(), ["call", "end begins", "end"]);
        });
    }

    #[test]
    fn a_call_that_only_the_end_releases_does_not_hold_it_up_for_ever() {
        let guarded = &Guarded::new(7);
        let inside = &Barrier::new(2);
        let (release, released) = mpsc::channel();
        thread::scope(|scope| {
            let stuck = scope.spawn(move || {
                guarded.call(|_| {
                    inside.wait();
                    released.recv_timeout(LONG)
                })
            });
            inside.wait();
            guarded.end(PAUSE, |handle| release.send(handle).unwrap());
            assert_eq!(stuck.join().unwrap(), Some(Ok(7)));
        });
    }
}
