//! Collectives, faults and launching, on thread ranks and on real processes.

mod answers;
mod job;
mod launcher;
mod pretend;
mod processes;
mod thread_faults;
mod threads;
