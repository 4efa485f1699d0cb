// All pairs in many dimensions on the tensor cores: |q|^2 + |x|^2 - 2 q.x, with each coordinate split into two
// float16 halves and the product taken as high * high + (high * low + low * high).
//
// A warp owns 32 queries and a block stages 64 points. STEPS sixteens of coordinates make a chunk. If one chunk is
// all there is (WHOLE), the queries stay in registers throughout.
// Tensor cores truncate as they add, so the large products, the small ones and the norms are summed apart.
#include "reducers.cuh"

constexpr int THREADS = 256, STAGE_POINTS = 64;

// `q` holds -2 q as (query tiles of 16, steps, half, lane) fragments, and `x` is (stages, steps, point tiles of 8, lane)
// with the high half in .x and .y, the low half in .z and .w.
struct TensorArgs {
    Reduction reduction;
    const uint4 *q, *x;
    const float *q_squares, *x_squares;
    i64 chunks;
};

// Up to 8 coordinates leave half a step free. PACKED puts low * high there, which saves one product of the three.
template <int STEPS, bool WHOLE, bool PACKED, class Reducer>
__global__ __launch_bounds__(THREADS) void tensor_pairs(const TensorArgs a) {
    __shared__ uint4 staged[STEPS][8][32];
    const int lane = lane_index(), chunks = WHOLE ? 1 : a.chunks;
    const i64 first_query = a.reduction.queries.first + (blockIdx.x * (i64)(THREADS / 32) + threadIdx.x / 32) * 32;
    Reducer reducer(a.reduction, first_query + lane / 4, 8);
    float q_squares[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) q_squares[r] = __ldg(a.q_squares + first_query + r * 8 + lane / 4);

    uint4 q[2][STEPS][2];
    const auto load_queries = [&](int chunk) {
#pragma unroll
        for (int t = 0; t < 2; ++t)
#pragma unroll
            for (int k = 0; k < 2 * STEPS; ++k)
                q[t][k / 2][k % 2] = __ldg(a.q + (((first_query / 16 + t) * chunks + chunk) * 2 * STEPS + k) * 32 + lane);
    };
    if (WHOLE) load_queries(0);

    const Stages stages(a.reduction.padded_points / STAGE_POINTS);
    // The next chunk of points is fetched into registers while this one is multiplied.
    uint4 next[STEPS];
    const auto fetch = [&](i64 chunk) {
#pragma unroll
        for (int k = 0; k < STEPS; ++k) next[k] = __ldg(a.x + (chunk * STEPS + k) * THREADS + threadIdx.x);
    };
    if (stages.first < stages.stop) fetch(stages.first * chunks);

    for (i64 stage = stages.first; stage < stages.stop; ++stage) {
        float earlier[WHOLE ? 1 : 8][ROWS][2] = {};
        for (int chunk = 0; chunk < chunks; ++chunk) {
            if (!WHOLE) load_queries(chunk);
            __syncthreads();
#pragma unroll
            for (int k = 0; k < STEPS; ++k) staged[k][threadIdx.x / 32][lane] = next[k];
            __syncthreads();
            fetch(min(stage * chunks + chunk + 1, stages.stop * chunks - 1));
#pragma unroll(WHOLE && STEPS > 2 ? 2 : 8)
            for (int u = 0; u < 8; ++u) {
                auto& products = earlier[WHOLE ? 0 : u];
                float large[2][4] = {}, small[2][4] = {};
#pragma unroll
                for (int k = 0; k < STEPS; ++k) {
                    const uint4 x = staged[k][u][lane];
#pragma unroll
                    for (int t = 0; t < 2; ++t) {
                        multiply_add(small[t], q[t][k][0], x.z, x.w);
                        if (!PACKED) multiply_add(small[t], q[t][k][1], x.x, x.y);
                        // In a single step the small products come first, so they may share the sum.
                        multiply_add(STEPS == 1 ? small[t] : large[t], q[t][k][0], x.x, x.y);
                    }
                }
#pragma unroll
                for (int e = 0; e < 8; ++e) {
                    const float product = STEPS == 1 ? small[e / 4][e % 4] : large[e / 4][e % 4] + small[e / 4][e % 4];
                    products[e / 2][e % 2] = WHOLE ? product : products[e / 2][e % 2] + product;
                }
                if (chunk < chunks - 1) continue;
                const i64 j = stage * STAGE_POINTS + u * 8 + lane % 4 * 2;
                const Two<float> x_squares = load_two(a.x_squares + j);
#pragma unroll
                for (int e = 0; e < 8; ++e) products[e / 2][e % 2] = products[e / 2][e % 2] + q_squares[e / 2] + x_squares.of[e % 2];
                reducer.add(j, products);
                if (u % 4 == 3) reducer.end_leaf(stage * 2 + u / 4);
            }
        }
        reducer.end_stage();
    }
    reducer.finish();
}
