// A Gaussian on a grid in many dimensions: out[t][a * last.count + b] += sum_j amounts[t][j] F_a(j) G_b(j).
//
// The window is a product of F over the first DA axes and G over the last DB. A warp owns 16 by 32 nodes, 4 by 4 to a
// lane, and walks the tree for the leaves that matter to them. So 48 exponentials serve a point's 512 pairs.
// Each factor is raised by 2^BOOST, as far as the 4,096 pairs between two writes can be without overflow.
#include "split.cuh"

constexpr int WARPS = 2, FIRST = 16, LAST = 32, OWN = 4;
constexpr float BOOST = 57, FARTHEST = 125 + BOOST;

// Some axes' nodes, in compact tiles. `nodes` is (places, axes), split. `numbers` is -1 in the padding.
struct Side {
    const float2* nodes;
    const i64* numbers;
    i64 tiles, count;
};

// `x` is (DA + DB, count), split, and `amounts` (T, count). A launch serves the pairs of tiles from `start` to stop - 1.
struct GridArgs {
    i64 count;
    const float2* x;
    Levels<float2> boxes;
    const float* amounts;
    Side first, last;
    i64 start, stop;
    double log2_allowance;
    double* out;
};

template <int AXES>
INLINE float factor(const float2* x, const float2* node) {
    float2 squared = {-BOOST, 0};
#pragma unroll
    for (int k = 0; k < AXES; ++k) add_square(squared, {x[k].x - node[k].x, x[k].y - node[k].y});
    return squared.x < 126 ? halvings(squared.x) * halvings(squared.y) : 0;
}

template <int AXES, int D>
INLINE float4 four_factors(const float2* x, const float2 (*nodes)[D], int first_axis) {
    const auto at = [&](int node) { return factor<AXES>(x + first_axis, nodes[node] + first_axis); };
    return {at(0), at(1), at(2), at(3)};
}

template <int DA, int DB, int T>
__global__ __launch_bounds__(32 * WARPS) void grid_sums(const GridArgs a) {
    constexpr int D = DA + DB;
    // Four more columns keep the lanes' stores in different banks.
    __shared__ __align__(16) float all_staged[WARPS][LEAF][T * FIRST + LAST + 4];
    __shared__ float2 all_nodes[WARPS][LAST][D];
    __shared__ float all_corners[WARPS][2][D];
    const int warp = threadIdx.x / 32, lane = lane_index(), own_a = lane / 8 * OWN, own_b = lane % 8 * OWN;
    const i64 tile = a.start + blockIdx.x * (i64)WARPS + warp;
    if (tile >= a.stop) return;
    auto& staged = all_staged[warp];
    auto& nodes = all_nodes[warp];
    auto& corners = all_corners[warp];
    const i64 first_a = tile / a.last.tiles * FIRST, first_b = tile % a.last.tiles * LAST;

    // Lane l keeps the l-th node of each side. The first side's come twice.
    float own[D];
#pragma unroll
    for (int k = 0; k < D; ++k) {
        nodes[lane][k] = k < DA ? __ldg(a.first.nodes + (first_a + lane % FIRST) * DA + k) : __ldg(a.last.nodes + (first_b + lane) * DB + k - DA);
        own[k] = nodes[lane][k].x;
        const auto least = [](float x, float y) { return fminf(x, y); };
        const float low = warp_reduce(own[k], least), high = -warp_reduce(-own[k], least);
        if (lane == 0) corners[0][k] = low, corners[1][k] = high;
    }
    __syncwarp();

    // The squared gap along axis k from a box to an interval, by their high parts.
    const auto gap = [&](int level, unsigned box, int k, float low, float high) {
        const unsigned entries = entries_at(a.count, level);
        const float2* boxes = a.boxes.level[level];
        const float apart = fmaxf(__ldg(boxes + (k * entries + box)).x - high, low + __ldg(boxes + ((D + k) * entries + box)).x);
        return lift<EUCLIDEAN>(fmaxf(apart - 2 / SPLIT_STEPS, 0.f), 2.f);
    };
    const auto bound = [&](int level, i64 box) {
        float folded = 0;
#pragma unroll
        for (int k = 0; k < D; ++k) folded += gap(level, box, k, corners[0][k], corners[1][k]);
        return folded;
    };

    // `cut` is the exponent past which all the points together cannot matter beside a node's total so far.
    float part[T][OWN][OWN] = {}, sum[T][OWN][OWN] = {}, cut[OWN][OWN], limit = FARTHEST;
#pragma unroll
    for (int e = 0; e < OWN * OWN; ++e) cut[e / OWN][e % OWN] = FARTHEST;
    const float allowance = (float)a.log2_allowance + 2 * BOOST + 127;
    const auto tighten = [&] {
        float farthest = 0;
#pragma unroll
        for (int e = 0; e < OWN * OWN; ++e) {
            const int i = e / OWN, j = e % OWN;
#pragma unroll
            for (int t = 0; t < T; ++t) sum[t][i][j] += part[t][i][j], part[t][i][j] = 0;
            cut[i][j] = fminf(cut[i][j], allowance - (int)(__float_as_uint(sum[0][i][j]) >> 23));
            farthest = fmaxf(farthest, cut[i][j]);
        }
        limit = __uint_as_float(~warp_min_bits(~__float_as_uint(farthest)));
    };
    const auto write = [&] {
#pragma unroll
        for (int e = 0; e < OWN * OWN; ++e) {
            const i64 row = __ldg(a.first.numbers + first_a + own_a + e / OWN), column = __ldg(a.last.numbers + first_b + own_b + e % OWN);
#pragma unroll
            for (int t = 0; t < T; ++t) {
                float& value = sum[t][e / OWN][e % OWN];
                if (row >= 0 && column >= 0 && value != 0)
                    atomicAdd(a.out + (t * a.first.count + row) * a.last.count + column, value * power_of_two(-2 * BOOST));
                value = 0;
            }
        }
    };

    Walk walk(a.count, a.boxes.depth, 1 << 30);
    int leaves = 0;
    for (i64 leaf; walk.next(bound, limit, leaf);) {
        float gap_a = 0, gap_b = 0, gaps_b[OWN];
#pragma unroll
        for (int k = 0; k < D; ++k) (k < DA ? gap_a : gap_b) += gap(0, leaf, k, own[k], own[k]);
#pragma unroll
        for (int j = 0; j < OWN; ++j) gaps_b[j] = __shfl_sync(ALL_LANES, gap_b, own_b + j);
        bool needed = false;
#pragma unroll
        for (int i = 0; i < OWN; ++i) {
            const float along_a = __shfl_sync(ALL_LANES, gap_a, own_a + i);
#pragma unroll
            for (int j = 0; j < OWN; ++j) needed |= along_a + gaps_b[j] <= cut[i][j];
        }
        if (!__any_sync(ALL_LANES, needed)) continue;

        const i64 point = min(leaf * LEAF + lane, a.count - 1);
        float2 x[D];
        float amounts[T];
#pragma unroll
        for (int k = 0; k < D; ++k) x[k] = __ldg(a.x + k * a.count + point);
#pragma unroll
        for (int t = 0; t < T; ++t) amounts[t] = point == leaf * LEAF + lane ? __ldg(a.amounts + t * a.count + point) : 0;
        __syncwarp();
#pragma unroll 1
        for (int node = 0; node < FIRST; node += 4) {
            const float4 f = four_factors<DA>(x, nodes + node, 0);
#pragma unroll
            for (int t = 0; t < T; ++t)
                (float4&)staged[lane][LAST + t * FIRST + node] = {f.x * amounts[t], f.y * amounts[t], f.z * amounts[t], f.w * amounts[t]};
        }
#pragma unroll 1
        for (int node = 0; node < LAST; node += 4) (float4&)staged[lane][node] = four_factors<DB>(x, nodes + node, DA);
        __syncwarp();

#pragma unroll 4
        for (int p = 0; p < LEAF; ++p)
#pragma unroll
            for (int e = 0; e < T * OWN * OWN; ++e) {
                const int t = e / (OWN * OWN), i = e / OWN % OWN, j = e % OWN;
                part[t][i][j] = fmaf(staged[p][LAST + t * FIRST + own_a + i], staged[p][own_b + j], part[t][i][j]);
            }
        if (++leaves % 2 == 0) tighten();
        if (leaves % 128 == 0) write();
    }
    tighten();
    write();
}
