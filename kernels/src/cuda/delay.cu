// Holds a stream up for a while, to provoke races.
extern "C" __global__ void delay(u64 nanoseconds) {
    const u64 begun = global_nanoseconds();
    while (global_nanoseconds() - begun < nanoseconds) __nanosleep(1000);
}
