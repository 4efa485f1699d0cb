// The careful pass for a Euclidean Gaussian, in float32. A warp owns one query, and a lane one point of each leaf.
//
// Exponents count halvings. Weights are kept relative to 2^-shift, the heaviest so far, so nothing underflows.
#include "split.cuh"

// Coordinate k of row j is x[j * row_step + k * axis_step]. `out` is (dims, count).
struct RowsArgs {
    const double* x;
    i64 count, dims, row_step, axis_step;
    const double *centre, *scale;
    float2* out;
};

template <int>
__global__ __launch_bounds__(256) void split_rows(const RowsArgs a) {
    const i64 j = blockIdx.x * (i64)256 + threadIdx.x;
    for (int k = 0; j < a.count && k < a.dims; ++k) {
        const double z = clamp((__ldg(a.x + j * a.row_step + k * a.axis_step) - __ldg(a.centre + k)) * __ldg(a.scale + k), -(double)CLIPPED, +(double)CLIPPED);
        const float high = rintf((float)z * SPLIT_STEPS) / SPLIT_STEPS;
        a.out[k * a.count + j] = {high, (float)(z - high)};
    }
}

// A staged point is a one, some of its offsets, and its weight times some of its values. The odd width spreads the banks.
constexpr int STAGED_WIDTH = 41;
// The mean exponent up to which its rounding is within the tolerance.
constexpr float MOST_ROUNDED = 10;

// `costs` is -log2 of the points' weights, split, or null. `values` is (C, points).
// `table` lists the staged axes, the staged value columns (0 for ones), and for each term three staged columns to multiply.
// `out` is as for careful_sums. An infinite log scale marks a query that needs float64.
struct SplitArgs {
    Search search;
    Split split;
    const float2* costs;
    const float* values;
    const int* table;
    i64 axis_count, value_count, term_count;
    double log2_allowance;
    double* out;
};

// With BY_TERM a lane sums SLOTS terms over all of a leaf's near points. Else it sums SLOTS value columns of its own point.
// With RADII the exponent is rounded.
template <int D, int SLOTS, bool BY_TERM, bool RADII>
__global__ __launch_bounds__(32 * SEARCH_WARPS) void split_sums(const SplitArgs a) {
    __shared__ float all_staged[SEARCH_WARPS][BY_TERM ? LEAF : 1][STAGED_WIDTH];
    const Search& search = a.search;
    if (SplitSearcher<D>::own_slot(search) >= search.queries.stop) return;
    SplitSearcher<D> searcher(search, a.split);
    auto& staged = all_staged[threadIdx.x / 32];
    const int lane = lane_index();
    const int *value_columns = a.table + a.axis_count, *terms = value_columns + a.value_count;
    const float per_radius = 1 / (searcher.radius * a.split.unit), allowance = a.log2_allowance;
    const float narrowing = RADII ? per_radius * per_radius * (float)(GAUSSIAN_UNIT * GAUSSIAN_UNIT) : 1;
    const float least = search.queries.log_floor ? (float)__ldg(search.queries.log_floor + searcher.query) * -1.442695f : endless();
    const auto value = [&](int c, i64 j) { return __ldg(value_columns + c) ? __ldg(a.values + (__ldg(value_columns + c) - 1) * search.points.count + j) : 1; };

    int factors[SLOTS][3];
#pragma unroll
    for (int f = 0; BY_TERM && f < 3 * SLOTS; ++f) factors[f / 3][f % 3] = __ldg(terms + 3 * min(f / 3 * 32 + lane, (int)a.term_count - 1) + f % 3);
    bool served = RADII ? per_radius < SPLIT_STEPS && per_radius > 1e3f / CLIPPED : searcher.lies_within(LARGEST_HIGH / 2);

    Compensated<float> sums[SLOTS];
    float shift = EXACT_BELOW, rounding = 0, limit = fminf(allowance + least + 1, EXACT_BELOW);
    for (i64 j; served && searcher.next(fmaxf(limit, 0.f) / narrowing, j);) {
        float2 exponent = RADII ? float2{0, searcher.rounded(j) * narrowing} : searcher.squared(j);
        const bool near = exponent.x + exponent.y <= limit;
        unsigned waiting = __ballot_sync(ALL_LANES, near);
        if (!waiting) continue;
        if (near && a.costs) exponent = {exponent.x + __ldg(a.costs + j).x, exponent.y + __ldg(a.costs + j).y};
        const float whole = near ? fmaxf(floorf(exponent.x + exponent.y), 0.f) : EXACT_BELOW;
        if (__any_sync(ALL_LANES, whole < shift)) {
            const float lower = __uint_as_float(warp_min_bits(__float_as_uint(fabsf(whole))));
#pragma unroll
            for (int s = 0; s < SLOTS; ++s) sums[s].rescale(halvings(shift - lower));
            rounding *= halvings(shift - lower);
            shift = lower;
            limit = fminf(limit, allowance + shift + 1);
        }
        const float weight = near ? halvings((exponent.x - shift) + exponent.y) : 0;
        if (RADII && near) rounding += weight * (exponent.y - MOST_ROUNDED);
        if constexpr (BY_TERM) {
            __syncwarp();
            if (near) {
                staged[lane][0] = 1;
                for (int c = 0; c < a.axis_count; ++c) {
                    const int k = __ldg(a.table + c);
                    const float2 u = searcher.offset(j, k, searcher.stored(k));
                    staged[lane][1 + c] = (u.x + u.y) * per_radius;
                }
                for (int c = 0; c < a.value_count; ++c) staged[lane][1 + a.axis_count + c] = weight * value(c, j);
            }
            __syncwarp();
            float parts[SLOTS] = {};
            for (; waiting; waiting &= waiting - 1) {
                const float* point = staged[__ffs(waiting) - 1];
#pragma unroll
                for (int s = 0; s < SLOTS; ++s) parts[s] = fmaf(point[factors[s][0]] * point[factors[s][1]], point[factors[s][2]], parts[s]);
            }
#pragma unroll
            for (int s = 0; s < SLOTS; ++s) sums[s].add(parts[s]);
        } else if (near) {
#pragma unroll
            for (int s = 0; s < SLOTS; ++s) sums[s].add(weight * value(s, j));
        }
    }

    served &= limit < EXACT_BELOW - 1 && (!RADII || warp_sum(rounding) <= 0);
    double* out = a.out + blockIdx.y * (1 + a.term_count) * search.queries.count + searcher.query;
    if (lane == 0) out[0] = !served ? infinity() : shift < EXACT_BELOW ? shift * -0.6931471805599453 : -1.7e308;
#pragma unroll
    for (int s = 0; s < SLOTS; ++s) {
        const int t = BY_TERM ? s * 32 + lane : s;
        const float sum = BY_TERM ? sums[s].sum : warp_sum(sums[s].sum);
        if (BY_TERM ? t < a.term_count : lane == 0) out[(1 + t) * search.queries.count] = sum;
    }
}
