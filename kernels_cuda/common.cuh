// The arguments that kernels share, and small helpers.
//
// Every kernel takes one struct whose fields are all 8 bytes wide. The launch code packs them in this order.
#include "ptx.cuh"

#define INLINE __device__ __forceinline__

typedef long long i64;

constexpr unsigned ALL_LANES = 0xffffffffu;
// Points in a leaf, and children of any other node: one for each lane of a warp.
constexpr int LEAF = 32;
constexpr int MOST_LEVELS = 7;

// Coordinate k of point j is x[j * row_step + k * axis_step]. Null weights are ones. `values` is (C, count).
// `rows` gives each point's row in the user's order, and is null if that is the order here.
struct Points {
    const double* x;
    i64 count, dims, row_step, axis_step;
    const double *weights, *log_weights, *values;
    const i64* rows;
    double total_weight;
};

// `x` is (count, dims). A launch serves slots first to stop - 1, and slot s is query order[s], or s if that is null.
// A warp that would walk more than `most_leaves` stops, and marks its slots `unfinished`.
// `exclude` counts in the points' order. Any of the last four may be null.
struct Queries {
    const double* x;
    i64 count, first, stop;
    const i64* order;
    i64 most_leaves;
    bool* unfinished;
    const i64* exclude;
    const double *radii, *origins, *log_floor;

    INLINE i64 at(i64 slot) const { return order ? __ldg(order + slot) : slot; }
    INLINE i64 excluded(i64 query) const { return exclude ? __ldg(exclude + query) : -1; }
};

template <class Real>
INLINE constexpr bool is_single() { return sizeof(Real) == 4; }

// Half the gap between one and the next number.
template <class Real>
INLINE constexpr float roundoff() { return is_single<Real>() ? 6e-8f : 1.2e-16f; }

INLINE double infinity() { return __longlong_as_double(0x7ff0000000000000LL); }
INLINE float endless() { return __uint_as_float(0x7f800000u); }
INLINE int lane_index() { return threadIdx.x % 32; }

INLINE double power_of_two(int exponent) { return __longlong_as_double((i64)(1023 + exponent) << 52); }

// 2^-x.
INLINE float halvings(float x) { return fast_halvings(x); }
INLINE double halvings(double x) { return exp2(-x); }
INLINE double clamped_complement(double x) { return x < 1 ? 1 - x : 0; }
INLINE float square_root(float x) { return fast_sqrt(x); }
INLINE double square_root(double x) { return sqrt(x); }

// For doubles a comparison is far cheaper than fmin and fmax, which must look out for NaN.
INLINE float lesser(float a, float b) { return fminf(a, b); }
INLINE float greater(float a, float b) { return fmaxf(a, b); }
INLINE double lesser(double a, double b) { return a < b ? a : b; }
INLINE double greater(double a, double b) { return a > b ? a : b; }

template <class T>
INLINE T clamp(T x, T low, T high) { return lesser(greater(x, low), high); }

template <class T, class Combine>
INLINE T warp_reduce(T x, Combine combine) {
    for (int step = 16; step; step /= 2) x = combine(x, __shfl_xor_sync(ALL_LANES, x, step));
    return x;
}

template <class T>
INLINE T warp_sum(T x) { return warp_reduce(x, [](T a, T b) { return a + b; }); }
INLINE double warp_min(double x) { return warp_reduce(x, [](double a, double b) { return lesser(a, b); }); }
INLINE double warp_max(double x) { return -warp_min(-x); }

// Kahan's sum.
template <class Real>
struct Compensated {
    Real sum = 0, excess = 0;

    INLINE void add(Real x) {
        const Real next = sum + (x -= excess);
        excess = (next - sum) - x;
        sum = next;
    }
    INLINE void rescale(Real factor) { sum *= factor, excess *= factor; }
};
