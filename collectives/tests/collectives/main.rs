//! Collectives, faults and launching, on thread ranks and on real processes.

mod answers;
mod pretend;
mod thread_faults;
mod threads;
