// Building the tree: extents, keys along a Hilbert curve, and the minima that make each level of boxes.
#include "common.cuh"

// Minimum and maximum that keep a NaN, so that an extent also shows bad input.
INLINE double least(double a, double b) { return a != a || a < b ? a : b; }
INLINE double greatest(double a, double b) { return a != a || a > b ? a : b; }

struct ExtentArgs {
    const double *low, *high;
    i64 count, width;
    double* out;
};

// out (2, width) = the extremes of each column of `low` and of `high`, read as tables `width` wide.
// A width that is a multiple of the dimension keeps each thread to one of the user's columns.
template <int UNUSED>
__global__ void extent(const ExtentArgs a) {
    const i64 column = blockIdx.x * (i64)blockDim.x + threadIdx.x;
    if (column >= a.width) return;
    double low = infinity(), high = -infinity();
#pragma unroll 8
    for (i64 i = column; i < a.count; i += a.width) {
        low = least(low, __ldg(a.low + i));
        high = greatest(high, __ldg(a.high + i));
    }
    a.out[column] = low;
    a.out[a.width + column] = high;
}

struct MinimaArgs {
    const void* table;
    i64 rows, columns;
    double sign;
    void* out;
};

// out (rows, ceil(columns / 32)) = the least of sign * table over each 32 columns. A warp owns one entry.
template <class T>
__global__ void minima(const MinimaArgs a) {
    const i64 groups = (a.columns + LEAF - 1) / LEAF, entry = (blockIdx.x * (i64)blockDim.x + threadIdx.x) / 32;
    if (entry >= a.rows * groups) return;
    const i64 row = entry / groups, column = min((entry - row * groups) * LEAF + lane_index(), a.columns - 1);
    const T value = (T)a.sign * __ldg((const T*)a.table + row * a.columns + column);
    const T result = warp_reduce(value, [](T x, T y) { return fmin(x, y); });
    if (lane_index() == 0) ((T*)a.out)[entry] = result;
}

template <int D>
struct KeyArgs {
    const double* x;
    i64 count;
    double centre[D], scale[D];
    unsigned long long* keys;
};

// keys[i] = the position of point i along a Hilbert curve, which unlike Morton's never jumps, so boxes stay tight.
// Coordinates are squashed by asinh first, so that an outlier cannot use up the key's bits.
template <int D>
__global__ void curve_keys(const KeyArgs<D> a) {
    constexpr int BITS = 63 / D < 23 ? 63 / D : 23;
    constexpr float SPAN = 0.45f * BITS;
    const i64 i = blockIdx.x * (i64)blockDim.x + threadIdx.x;
    if (i >= a.count) return;
    unsigned cell[D];
#pragma unroll
    for (int k = 0; k < D; ++k) {
        const float squashed = asinhf((float)((__ldg(a.x + i * D + k) - a.centre[k]) * a.scale[k]));
        cell[k] = (unsigned)clamp((squashed / SPAN + 1) * (1 << (BITS - 1)), 0.f, (float)((1 << BITS) - 1));
    }
    // From the top bit down, reflect or swap the lower bits into the frame of the sub-cube (Skilling 2004).
    unsigned long long gray = 0;
    for (int bit = BITS - 1; bit >= 0; --bit) {
        const unsigned lower = (1u << bit) - 1;
#pragma unroll
        for (int k = 0; k < D; ++k) {
            const bool set = cell[k] >> bit & 1;
            const unsigned swapped = set ? 0 : (cell[0] ^ cell[k]) & lower;
            cell[0] ^= set ? lower : swapped;
            cell[k] ^= swapped;
            gray = gray << 1 | set;
        }
    }
    for (int shift = 1; shift < 64; shift *= 2) gray ^= gray >> shift;
    a.keys[i] = gray;
}
