// Enough of CUDA to run gpukde's kernels on a CPU. It stands in for kernels_cuda/ptx.cuh too.
//
// Blocks run one after another. A block's threads are fibers: each runs alone until it meets a barrier or a warp
// operation, so a missing barrier reads stale data every time. Every load and atomic is checked against the arrays
// that the launch was given.
#include <algorithm>
#include <cmath>
#include <cstring>

using std::exp, std::exp2, std::fabs, std::floor, std::fma, std::fmax, std::fmin, std::log, std::log2, std::pow, std::sqrt;

#define __global__
#define __device__
#define __forceinline__ inline
#define __shared__ static
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)

struct Index { unsigned x, y; };
struct uint4 { unsigned x, y, z, w; };
struct uint2 { unsigned x, y; };
struct float4 { float x, y, z, w; };
struct float2 { float x, y; };
struct double2 { double x, y; };

extern Index threadIdx, blockIdx, blockDim, gridDim;
void __syncthreads();
void __syncwarp();
void check_access(const void* address, unsigned long bytes);
// Posts up to 32 bytes and returns the warp's 32 posts, once every lane has made one.
const char (*exchange(const void* value, unsigned long bytes))[32];

template <class T> T min(T a, T b) { return b < a ? b : a; }
template <class T> T max(T a, T b) { return a < b ? b : a; }
template <class To, class From> To bits_as(const From& from) { To to; std::memcpy(&to, &from, sizeof to); return to; }

template <class T> T __ldg(const T* address) { check_access(address, sizeof(T)); return *address; }
inline void atomicAdd(double* address, double value) { check_access(address, sizeof value); *address += value; }

template <class T> T __shfl_sync(unsigned, T value, int lane) { return bits_as<T>(exchange(&value, sizeof value)[lane % 32]); }
template <class T> T __shfl_xor_sync(unsigned mask, T value, int step) { return __shfl_sync(mask, value, threadIdx.x % 32 ^ step); }
template <class T> T __shfl_up_sync(unsigned mask, T value, int step) {
    const int lane = threadIdx.x % 32;
    return __shfl_sync(mask, value, lane < step ? lane : lane - step);
}
inline unsigned __ballot_sync(unsigned, bool vote) {
    const auto votes = exchange(&vote, 1);
    unsigned ballot = 0;
    for (int lane = 0; lane < 32; ++lane) ballot |= unsigned(votes[lane][0] != 0) << lane;
    return ballot;
}
inline bool __any_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) != 0; }
inline bool __all_sync(unsigned mask, bool vote) { return __ballot_sync(mask, vote) == mask; }

inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(unsigned x) { return __builtin_clz(x); }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double __dadd_rn(double a, double b) { return a + b; }
#define __log2f std::log2
inline double __longlong_as_double(long long x) { return bits_as<double>(x); }
inline long long __double_as_longlong(double x) { return bits_as<long long>(x); }
inline int __double2hiint(double x) { return bits_as<long long>(x) >> 32; }
inline float __uint_as_float(unsigned x) { return bits_as<float>(x); }
inline unsigned __float_as_uint(float x) { return bits_as<unsigned>(x); }

// CuPy compiles with denormals flushed to zero.
inline float fast_halvings(float x) { return x > 126 ? 0 : exp2(-x); }
inline float clamped_complement(float x) { return fmin(fmax(1 - x, 0.f), 1.f); }
inline float fast_sqrt(float x) { return sqrt(x); }

inline unsigned warp_min_bits(unsigned x) {
    const auto all = exchange(&x, sizeof x);
    for (int lane = 0; lane < 32; ++lane) x = min(x, bits_as<unsigned>(all[lane]));
    return x;
}

void multiply_add(float (&c)[4], const uint4& a, unsigned b0, unsigned b1);

template <class Args>
int call_kernel(void (*kernel)(Args), const void* packed, unsigned long bytes) {
    if (bytes == sizeof(Args)) kernel(*static_cast<const Args*>(packed));
    return bytes == sizeof(Args);
}
