// All pairs in many dimensions on the tensor cores: |q|^2 + |x|^2 - 2 q.x, with each coordinate split into two
// float16 halves and the product taken as high * high + (high * low + low * high).
//
// A warp owns 32 queries and a block stages 64 points. STEPS sixteens of coordinates make a chunk. If one chunk is
// all there is (WHOLE), the queries stay in registers throughout.
// Tensor cores truncate as they add, so the large products, the small ones and the norms are summed apart.
//
// The EXACT form has three parts. The high ones lie on a grid so coarse that their products add up with no rounding,
// and the other five products are small. It takes twice as long, and serves far queries.
#include "reducers.cuh"

constexpr int THREADS = 256, STAGE_POINTS = 64;

// `q` holds -2 q as (query tiles of 16, steps, half, lane) fragments, and `x` is (stages, steps, point tiles of 8, lane)
// with the high half in .x and .y, the low half in .z and .w. The EXACT form's third parts are one more "half" of `q`
// and all of `x_third`, its squares are those of the high parts, and the rests complete them.
struct TensorArgs {
    Reduction reduction;
    const uint4 *q, *x;
    const float *q_squares, *x_squares;
    i64 chunks;
    const uint2* x_third;
    const float *q_rests, *x_rests;
};

INLINE void complete(float (&products)[ROWS][2], const float (&of_queries)[ROWS], const float* of_points) {
    const Two<float> two = load_two(of_points);
#pragma unroll
    for (int e = 0; e < 8; ++e) products[e / 2][e % 2] = products[e / 2][e % 2] + of_queries[e / 2] + two.of[e % 2];
}

// Up to 8 coordinates leave half a step free. PACKED puts low * high there, which saves one product of the three.
template <int STEPS, bool WHOLE, bool PACKED, bool EXACT, class Reducer>
__global__ __launch_bounds__(THREADS) void tensor_pairs(const TensorArgs a) {
    constexpr int PARTS = EXACT ? 3 : 2;
    __shared__ uint4 staged[STEPS][8][32];
    __shared__ uint2 staged_third[EXACT ? STEPS : 1][8][32];
    const int lane = lane_index(), chunks = WHOLE ? 1 : a.chunks;
    const i64 first_query = a.reduction.queries.first + (blockIdx.x * (i64)(THREADS / 32) + threadIdx.x / 32) * 32;
    Reducer reducer(a.reduction, first_query + lane / 4, 8);
    float q_squares[ROWS], q_rests[ROWS];
#pragma unroll
    for (int r = 0; r < ROWS; ++r) {
        q_squares[r] = __ldg(a.q_squares + first_query + r * 8 + lane / 4);
        if (EXACT) q_rests[r] = __ldg(a.q_rests + first_query + r * 8 + lane / 4);
    }

    uint4 q[2][STEPS][PARTS];
    const auto load_queries = [&](int chunk) {
#pragma unroll
        for (int t = 0; t < 2; ++t)
#pragma unroll
            for (int k = 0; k < PARTS * STEPS; ++k)
                q[t][k / PARTS][k % PARTS] = __ldg(a.q + (((first_query / 16 + t) * chunks + chunk) * PARTS * STEPS + k) * 32 + lane);
    };
    if (WHOLE) load_queries(0);

    const Stages stages(a.reduction.padded_points / STAGE_POINTS);
    // The next chunk of points is fetched into registers while this one is multiplied.
    uint4 next[STEPS];
    uint2 next_third[STEPS];
    const auto fetch = [&](i64 chunk) {
#pragma unroll
        for (int k = 0; k < STEPS; ++k) {
            next[k] = __ldg(a.x + (chunk * STEPS + k) * THREADS + threadIdx.x);
            if (EXACT) next_third[k] = __ldg(a.x_third + (chunk * STEPS + k) * THREADS + threadIdx.x);
        }
    };
    if (stages.first < stages.stop) fetch(stages.first * chunks);

    for (i64 stage = stages.first; stage < stages.stop; ++stage) {
        float earlier[WHOLE ? 1 : 8][ROWS][2] = {}, earlier_rests[WHOLE ? 1 : 8][ROWS][2] = {};
        for (int chunk = 0; chunk < chunks; ++chunk) {
            if (!WHOLE) load_queries(chunk);
            __syncthreads();
#pragma unroll
            for (int k = 0; k < STEPS; ++k) {
                staged[k][threadIdx.x / 32][lane] = next[k];
                if (EXACT) staged_third[k][threadIdx.x / 32][lane] = next_third[k];
            }
            __syncthreads();
            fetch(min(stage * chunks + chunk + 1, stages.stop * chunks - 1));
#pragma unroll(WHOLE && (EXACT || STEPS > 2) ? 2 : 8)
            for (int u = 0; u < 8; ++u) {
                auto &products = earlier[WHOLE ? 0 : u], &rests = earlier_rests[WHOLE ? 0 : u];
                // In a single step the small products come first, so they may share the sum.
                constexpr bool APART = EXACT || STEPS > 1;
                float large[2][4] = {}, small[2][4] = {}, tiny[2][4] = {};
#pragma unroll
                for (int k = 0; k < STEPS; ++k) {
                    const uint4 x = staged[k][u][lane];
#pragma unroll
                    for (int t = 0; t < 2; ++t) {
                        multiply_add(small[t], q[t][k][0], x.z, x.w);
                        if (!PACKED) multiply_add(small[t], q[t][k][1], x.x, x.y);
                        multiply_add(APART ? large[t] : small[t], q[t][k][0], x.x, x.y);
                        if constexpr (EXACT) {
                            multiply_add(tiny[t], q[t][k][0], staged_third[k][u][lane].x, staged_third[k][u][lane].y);
                            multiply_add(tiny[t], q[t][k][2], x.x, x.y);
                            multiply_add(tiny[t], q[t][k][1], x.z, x.w);
                        }
                    }
                }
#pragma unroll
                for (int e = 0; e < 8; ++e) {
                    const float product = EXACT ? large[e / 4][e % 4] : APART ? large[e / 4][e % 4] + small[e / 4][e % 4] : small[e / 4][e % 4];
                    products[e / 2][e % 2] = WHOLE ? product : products[e / 2][e % 2] + product;
                    const float rest = small[e / 4][e % 4] + tiny[e / 4][e % 4];
                    if (EXACT) rests[e / 2][e % 2] = WHOLE ? rest : rests[e / 2][e % 2] + rest;
                }
                if (chunk < chunks - 1) continue;
                const i64 j = stage * STAGE_POINTS + u * 8 + lane % 4 * 2;
                complete(products, q_squares, a.x_squares + j);
                if constexpr (EXACT) {
                    complete(rests, q_rests, a.x_rests + j);
                    reducer.add(j, products, rests);
                } else {
                    reducer.add(j, products);
                }
                if (u % 4 == 3) reducer.end_leaf(stage * 2 + u / 4);
            }
        }
        reducer.end_stage();
    }
    reducer.finish();
}
