// Put in front of every kernel's source. It needs no CUDA header, so NVRTC alone can compile the kernels.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

struct bf16 { u16 bits; };
struct f16 { u16 bits; };

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")

DEVICE float to_float(float x) { return x; }
DEVICE float to_float(bf16 x) { return __uint_as_float((u32)x.bits << 16); }
DEVICE float to_float(f16 x) {
    float y;
    asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(x.bits));
    return y;
}

// Rounds to nearest, ties to even.
template <class To> DEVICE To from_float(float x);
template <> DEVICE float from_float<float>(float x) { return x; }
template <> DEVICE bf16 from_float<bf16>(float x) {
    bf16 y;
    asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
}
template <> DEVICE f16 from_float<f16>(float x) {
    f16 y;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(y.bits) : "f"(x));
    return y;
}

// The exponent of the FP8 scale that fits a magnitude with these bits, as in `scale_bits` in ops/fp8/cpu.rs.
DEVICE u32 fitting_exponent(u32 bits) { return max((bits + 0x1fffff) >> 23, 9u) - 8; }

// Raises an FP8 scale to fit the values that a kernel stores as E.
// With a null scale it does nothing. Of two magnitudes or scales, the larger has the larger bits, and NaN the largest.
template <class E> struct Fit {
    u32* scale;
    u32 known = 0;
    float largest = 0.0f;

    // Most blocks find the scale large enough, and skip their atomic. That pays if they `look` before their other loads.
    DEVICE explicit Fit(float* to_raise, bool look = true) : scale((u32*)to_raise) {
        if (look && scale && threadIdx.x == 0) known = *(volatile u32*)scale;
    }

    DEVICE void add(float value) { asm("max.NaN.f32 %0, %0, %1;" : "+f"(largest) : "f"(fabsf(value))); }

    template <int N> DEVICE void add(const float (&values)[N], int count = N) {
        if (!scale) return;
        _Pragma("unroll") for (int i = 0; i < N; i++) if (i < count) add(values[i]);
    }

    // All threads of a warp end with this, or all threads of a block with `finish_block`.
    DEVICE void finish_warp() const {
        if (scale) raise(__reduce_max_sync(~0u, __float_as_uint(largest)));
    }

    DEVICE void finish_block() const {
        if (!scale) return;
        __shared__ u32 by_warp[32];
        const u32 of_warp = __reduce_max_sync(~0u, __float_as_uint(largest));
        if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = of_warp;
        __syncthreads();
        if (threadIdx.x < 32) raise(__reduce_max_sync(~0u, threadIdx.x < blockDim.x / 32 ? by_warp[threadIdx.x] : 0));
    }

    // The bits of the scale that fits an amax with these bits.
    DEVICE static u32 scale_for(u32 exact) {
        const u32 bits = __float_as_uint(to_float(from_float<E>(__uint_as_float(exact))));
        return bits >= 0x7f800000 ? 0x7fc00000 : fitting_exponent(bits) << 23;
    }

    DEVICE void raise(u32 exact) const {
        const u32 fitting = scale_for(exact);
        if (threadIdx.x % 32 == 0 && fitting > known) atomicMax(scale, fitting);
    }
};

// Programmatic dependent launch: see `Program::starts_early`. Returns once the stream's earlier kernels have ended, and
// lets the next one take the SMs that this one leaves.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

DEVICE u64 global_nanoseconds() {
    u64 now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    return now;
}

DEVICE u32 shared_address(const void* pointer) { return (u32)__cvta_generic_to_shared(pointer); }

// Four 8 × 8 matrices of 16-bit elements from shared memory, as tensor cores take them. Each lane names one row.
DEVICE void load_matrices(u32* to, u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
}
