// Spreading points onto a lattice and gathering from it, with Gaussian windows of F nodes along each of D axes.
//
// A cell is 4 nodes wide, and all its points share one footprint, centred on it.
#include "common.cuh"

constexpr int CELL = 4;

// `runs` is (D, most_runs, 3): each run's first cell, its cells, and where it starts in storage, in cells.
// `nodes` is the stored length of each axis. A window is 2^-(t * decay)^2 at t steps from its point.
// Copies of the lattice lie end to end, and `layers` gives each point's, or is null.
template <int D>
struct Frame {
    const double* runs;
    i64 most_runs, nodes[D];
    double steps[D], decay;
    const int* layers;
    i64 layer_count;

    // Returns the storage index of the first node of point i's footprint, or -1 if the point is outside.
    // offsets[k] is the point's distance from the footprint's middle, in steps.
    template <class Real>
    INLINE i64 locate(const double* x, i64 i, Real (&offsets)[D]) const {
        i64 corner = layers ? __ldg(layers + i) : 0;
        bool outside = false;
#pragma unroll
        for (int k = 0; k < D; ++k) {
            const double coordinate = __ldg(x + i * D + k), cell = floor(coordinate / (CELL * steps[k]));
            offsets[k] = fma(-cell, CELL * steps[k], coordinate) / steps[k] - CELL / 2;
            i64 stored = -1;
            for (const double *run = runs + k * most_runs * 3, *end = run + most_runs * 3; run < end; run += 3)
                if (cell >= __ldg(run) && cell < __ldg(run) + __ldg(run + 1)) stored = cell - __ldg(run) + __ldg(run + 2);
            outside |= stored < 0;
            corner = corner * nodes[k] + stored * CELL;
        }
        return outside ? -1 : corner;
    }

    template <int F, class Real>
    INLINE Real window(int node, Real offset) const {
        const Real t = (node - (Real)(F - 1) / 2 - offset) * (Real)decay;
        return halvings(t * t);
    }

    INLINE i64 size() const { return nodes[0] * (D > 1 ? nodes[1 % D] : 1) * (D > 2 ? nodes[2 % D] : 1); }
};

template <int D>
struct CellArgs {
    Frame<D> frame;
    const double* x;
    i64 count;
    int* keys;
};

// keys[i] orders the points by cell.
template <int D>
__global__ void cell_keys(const CellArgs<D> a) {
    const i64 i = blockIdx.x * (i64)blockDim.x + threadIdx.x;
    float offsets[D];
    if (i < a.count) a.keys[i] = a.frame.locate(a.x, i, offsets);
}

// `order` lists the points by cell; this launch takes first to stop - 1 of them. `values` is one column, or null.
template <int D>
struct SpreadArgs {
    Frame<D> frame;
    const double *x, *weights, *values;
    const i64* order;
    i64 first, stop;
    double* field;
};

constexpr int BATCH = 32, BLOCK_POINTS = 128;

// field += sum_j weights[j] * values[j] * window_j.
//
// A block takes 128 consecutive points, whose windows it stages 32 at a time. A thread owns one line of the footprint
// along the first axis and keeps its F sums in registers, so the lattice sees an atomic only when the cell changes.
// blockIdx.y deals out the lines where there are more than a block has threads.
template <class Real, int D, int F, int THREADS>
__global__ __launch_bounds__(THREADS) void spread(const SpreadArgs<D> a) {
    __shared__ __align__(16) Real windows[BATCH][D][F];
    __shared__ Real offsets[BATCH][D], amounts[BATCH];
    __shared__ i64 corners[BATCH];
    const int line = blockIdx.y * THREADS + threadIdx.x, last = line % F, middle = line / F;
    const bool has_line = line < (D == 1 ? 1 : D == 2 ? F : F * F);
    const i64 stride = a.frame.size() / a.frame.nodes[0], line_start = D == 3 ? middle * a.frame.nodes[D - 1] + last : last;

    Real sums[F] = {};
    i64 corner = -1;
    const auto flush = [&] {
#pragma unroll
        for (int node = 0; node < F; ++node) {
            if (corner >= 0) atomicAdd(a.field + corner + line_start + node * stride, (double)sums[node]);
            sums[node] = 0;
        }
    };

    const i64 first = a.first + blockIdx.x * (i64)BLOCK_POINTS, stop = min(first + BLOCK_POINTS, a.stop);
    for (i64 start = first; start < stop; start += BATCH) {
        const int count = min((i64)BATCH, stop - start);
        __syncthreads();
        if (threadIdx.x < count) {
            const i64 j = __ldg(a.order + start + threadIdx.x);
            corners[threadIdx.x] = a.frame.locate(a.x, j, offsets[threadIdx.x]);
            amounts[threadIdx.x] = (a.weights ? __ldg(a.weights + j) : 1) * (a.values ? __ldg(a.values + j) : 1);
        }
        __syncthreads();
        for (int e = threadIdx.x; e < count * D * F; e += THREADS) {
            const int j = e / (D * F), k = e / F % D;
            windows[j][k][e % F] = a.frame.template window<F>(e % F, offsets[j][k]);
        }
        __syncthreads();
        for (int j = 0; has_line && j < count; ++j) {
            if (corners[j] != corner) {
                flush();
                corner = corners[j];
            }
            const Real across = amounts[j] * (D > 1 ? windows[j][D - 1][last] : 1) * (D > 2 ? windows[j][1 % D][middle] : 1);
#pragma unroll
            for (int node = 0; node < F; ++node) sums[node] = fma(across, windows[j][0][node], sums[node]);
        }
    }
    flush();
}

// `fields` is (gridDim.y, layer_count, *nodes) in Real and `out` (gridDim.y, count). `order` may be null.
template <int D>
struct GatherArgs {
    Frame<D> frame;
    const double* x;
    const i64* order;
    i64 count, first, stop;
    const void* fields;
    double* out;
};

INLINE float dot_four(const float* nodes, const float* window, float sum) {
    const float4 four = __ldg((const float4*)nodes);
    return fmaf(four.w, window[3], fmaf(four.z, window[2], fmaf(four.y, window[1], fmaf(four.x, window[0], sum))));
}

INLINE double dot_four(const double* nodes, const double* window, double sum) {
    const double2 low = __ldg((const double2*)nodes), high = __ldg((const double2*)nodes + 1);
    return fma(high.y, window[3], fma(high.x, window[2], fma(low.y, window[1], fma(low.x, window[0], sum))));
}

// out[f][i] = sum over the footprint of fields[f] * window_i. A thread owns one query. Footprints start on whole
// cells, so rows load 16 bytes at a time, and queries in cell order load the same ones.
template <class Real, int D, int F>
__global__ __launch_bounds__(128) void gather(const GatherArgs<D> a) {
    const i64 slot = a.first + blockIdx.x * (i64)blockDim.x + threadIdx.x;
    if (slot >= a.stop) return;
    const i64 i = a.order ? __ldg(a.order + slot) : slot;
    Real offsets[D], last[F], sum = 0;
    const i64 corner = a.frame.locate(a.x, i, offsets);
    if (corner >= 0) {
#pragma unroll
        for (int node = 0; node < F; ++node) last[node] = a.frame.template window<F>(node, offsets[D - 1]);
        const Real* field = (const Real*)a.fields + blockIdx.y * a.frame.layer_count * a.frame.size() + corner;
        for (int outer = 0; outer < (D > 2 ? F : 1); ++outer) {
            Real plane = 0;
#pragma unroll 4
            for (int inner = 0; inner < (D > 1 ? F : 1); ++inner) {
                const Real* row = field + (outer * a.frame.nodes[1 % D] + inner) * a.frame.nodes[D - 1];
                Real along = 0;
#pragma unroll
                for (int node = 0; node < F; node += 4) along = dot_four(row + node, last + node, along);
                plane = fma(along, D > 1 ? a.frame.template window<F>(inner, offsets[(2 * D - 2) % D]) : (Real)1, plane);
            }
            sum = fma(plane, D > 2 ? a.frame.template window<F>(outer, offsets[0]) : (Real)1, sum);
        }
    }
    a.out[blockIdx.y * a.count + i] = sum;
}
