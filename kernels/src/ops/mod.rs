//! The math. Every operation checks its shapes, then only enqueues work on a stream, and allocates no device memory.
