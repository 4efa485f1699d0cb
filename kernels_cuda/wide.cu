// All pairs in many dimensions, under any norm, from differences: tiled in registers like a matrix product.
//
// A block owns 128 queries and meets 64 points at a stage, 16 coordinates at a time. A thread holds 4 x 8 distances.
// Each 16 coordinates are folded alone and then added, which keeps float32's rounding from growing with the dimension.
#include "reducers.cuh"

constexpr int THREADS = 256, BLOCK_QUERIES = 128, STAGE_POINTS = 64, DEPTH = 16;

// `q` (padded_dims, padded_queries) and `x` (padded_dims, padded_points) are centred, scaled and padded with zeros.
struct WideArgs {
    Reduction reduction;
    const void *q, *x;
    i64 padded_dims, padded_queries;
};

template <class Real, int WIDTH>
INLINE void stage_rows(Real (&staged)[DEPTH][WIDTH], const Real* rows, i64 stride) {
    constexpr int AT_ONCE = THREADS / WIDTH;
    const Real* own = rows + threadIdx.x / WIDTH * stride + threadIdx.x % WIDTH;
#pragma unroll
    for (int k = 0; k < DEPTH; k += AT_ONCE) staged[k + threadIdx.x / WIDTH][threadIdx.x % WIDTH] = __ldg(own + k * stride);
}

template <class Real, int NORM, class Reducer>
__global__ __launch_bounds__(THREADS) void wide_pairs(const WideArgs a) {
    __shared__ __align__(16) Real staged_q[DEPTH][BLOCK_QUERIES], staged_x[DEPTH][STAGE_POINTS];
    const int lane = lane_index(), warp = threadIdx.x / 32;
    const int own_q = warp / 2 * 32 + lane / 4 * ROWS, own_x = warp % 2 * LEAF + lane % 4 * 8;
    const i64 first_query = a.reduction.queries.first + blockIdx.x * (i64)BLOCK_QUERIES, n = a.reduction.padded_points;
    const Real p = a.reduction.window.p;
    Reducer reducer(a.reduction, first_query + own_q, 1);

    const Stages stages(n / STAGE_POINTS);
    for (i64 stage = stages.first; stage < stages.stop; ++stage) {
        Real folded[4][ROWS][2] = {};
        for (i64 depth = 0; depth < a.padded_dims; depth += DEPTH) {
            __syncthreads();
            stage_rows(staged_q, (const Real*)a.q + depth * a.padded_queries + first_query, a.padded_queries);
            stage_rows(staged_x, (const Real*)a.x + depth * n + stage * STAGE_POINTS, n);
            __syncthreads();

            Real fresh[4][ROWS][2] = {};
            auto& into = is_single<Real>() && NORM != CHEBYSHEV ? fresh : folded;
            const int filled = min((i64)DEPTH, a.reduction.points.dims - depth + 3) / 4 * 4;
#pragma unroll(NORM == GENERAL ? 1 : 4)
            for (int k = 0; k < filled; ++k)
#pragma unroll
                for (int j = 0; j < 8; ++j)
#pragma unroll
                    for (int r = 0; r < ROWS; ++r)
                        into[j / 2][r][j % 2] = fold<NORM>(into[j / 2][r][j % 2], staged_x[k][own_x + j] - staged_q[k][own_q + r], p);
            if (is_single<Real>() && NORM != CHEBYSHEV)
#pragma unroll
                for (int j = 0; j < 8; ++j)
#pragma unroll
                    for (int r = 0; r < ROWS; ++r) folded[j / 2][r][j % 2] += fresh[j / 2][r][j % 2];
        }
#pragma unroll
        for (int u = 0; u < 4; ++u) reducer.add(stage * STAGE_POINTS + own_x + 2 * u, folded[u]);
        reducer.end_leaf(stage * 2 + warp % 2);
        reducer.end_stage();
    }
    reducer.finish();
}
