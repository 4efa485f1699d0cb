// The careful pass: sums that hold their tolerance at any distance from the data.
//
// A warp owns one query, and a lane one point of each leaf. Gaussian weights are kept relative to the largest so far,
// so nothing underflows, and the search shrinks to the points that can matter beside that one.
#include "search.cuh"

// A term is a row of this many ints: its value column (0 for ones), its slope's axis or -1, and its axes, then -1.
constexpr int TERM_WIDTH = 10;

// `out` is (gridDim.y, 1 + term_count, queries): the log scale, then the sums.
struct CarefulArgs {
    Search search;
    const int* terms;
    i64 term_count, single;
    double skip_share;
    double* out;
};

// -K'(r) dr/du_k over K's own weight where that is a factor: the derivative with respect to the query.
template <int NORM>
INLINE double slope_factor(double u, double r, double p) {
    const double share = r > 0 ? fabs(u) / r : 0, sign = (u > 0) - (u < 0);
    return sign * (NORM == EUCLIDEAN ? share : NORM == MANHATTAN ? 1 : NORM == CHEBYSHEV ? share > 1 - 1e-15 : pow(share, p - 1));
}

template <int NORM, int D, int TERMS, bool MOMENTS>
__global__ __launch_bounds__(32 * SEARCH_WARPS) void careful_sums(const CarefulArgs a) {
    const Search& search = a.search;
    if (Searcher<NORM, D>::own_slot(search) >= search.queries.stop) return;
    Searcher<NORM, D> searcher(search);
    const Points& points = search.points;
    const Window& window = search.window;
    const bool gaussian = window.inner == GAUSSIAN;
    const double radius = searcher.radius, log_allowance = log(points.total_weight / a.skip_share);
    const double log_floor = search.queries.log_floor ? __ldg(search.queries.log_floor + searcher.query) : -infinity();
    const double* origin = search.queries.origins ? search.queries.origins + searcher.query * searcher.dims() : searcher.q;
    const auto gaussian_limit = [&](double top) {
        return lift<NORM>(radius * sqrt(2 * fmax(log_allowance - fmax(top, log_floor), 0.0)), window.p) * (1 + 1e-14);
    };

    double sums[TERMS] = {}, top = gaussian ? -infinity() : 0;
    double limit = gaussian ? gaussian_limit(top) : lift<NORM>(radius, window.p) * (1 + 1e-14);
    for (i64 j; searcher.next(limit, j);) {
        const double folded = searcher.folded(j);
        const bool near = folded <= limit && folded < infinity();
        if (!__any_sync(ALL_LANES, near)) continue;
        double weight = 0;
        if (gaussian) {
            const double exponent = searcher.log_weight(j, folded);
            if (__any_sync(ALL_LANES, exponent > top + 1)) {
                const double higher = warp_max(exponent), rescale = exp(top - higher);
#pragma unroll
                for (int t = 0; t < TERMS; ++t) sums[t] *= rescale;
                top = higher;
                limit = gaussian_limit(top);
            }
            if (exponent > -infinity()) weight = a.single ? halvings((float)((top - exponent) * 1.4426950408889634)) : exp(exponent - top);
        }
        if (!near) continue;
        const double r = !gaussian || MOMENTS ? root<NORM>(folded, window.p) / radius : 0;
        double descent = weight * r;
        if (!gaussian) {
            weight = searcher.sample_weight(j) * searcher.compact_weight(r);
            if (MOMENTS && window.outer && r < 1) {
                const double one_less = compact_profile(window.inner == 2 ? r * r : r, window.inner, window.outer - 1, window.table);
                descent = searcher.sample_weight(j) * window.outer * one_less * (window.inner == 2 ? 2 * r : 1);
            }
        }
        const double per_radius = MOMENTS ? 1 / radius : 0;
        const auto u = [&](int k) {
            const double difference = __ldg(points.x + j * points.row_step + k * points.axis_step) - __ldg(origin + k);
            return difference * __ldg(window.inverses + k) * per_radius;
        };
#pragma unroll
        for (int t = 0; t < TERMS; ++t) {
            if (t >= a.term_count) break;
            const int* term = a.terms + t * TERM_WIDTH;
            double amount = weight;
            if (MOMENTS) {
                if (__ldg(term + 1) >= 0) amount = descent * slope_factor<NORM>(u(__ldg(term + 1)), r, window.p);
#pragma unroll 1
                for (const int* axis = term + 2; __ldg(axis) >= 0; ++axis) amount *= u(__ldg(axis));
            }
            sums[t] += __ldg(term) ? amount * __ldg(points.values + (__ldg(term) - 1) * points.count + j) : amount;
        }
    }

    double* out = a.out + blockIdx.y * (1 + a.term_count) * search.queries.count + searcher.query;
    // A warp that met no point must not outweigh the others when their sums are merged.
    if (lane_index() == 0) out[0] = top > -infinity() ? top : -1.7e308;
#pragma unroll
    for (int t = 0; t < TERMS; ++t) {
        if (t >= a.term_count) break;
        const double sum = warp_sum(sums[t]);
        if (lane_index() == 0) out[(1 + t) * search.queries.count] = sum;
    }
}

// `span` is (2, queries). The weights to reach are exp(log_scale) * target.
struct RowAtWeightArgs {
    Search search;
    const i64* span;
    const double *log_scale, *target;
    i64* out;
};

// out[i] = the first row of the query's span at which the running weight reaches its target. Only rows of positive
// weight count: the last of them if the target is never reached, and -1 if there is none.
template <int NORM, int D>
__global__ __launch_bounds__(32 * SEARCH_WARPS) void row_at_weight(const RowAtWeightArgs a) {
    const Search& search = a.search;
    if (Searcher<NORM, D>::own_slot(search) >= search.queries.stop) return;
    const Searcher<NORM, D> searcher(search);
    const i64 i = searcher.query, stop = __ldg(a.span + search.queries.count + i);
    const double log_scale = __ldg(a.log_scale + i), target = __ldg(a.target + i), unit = exp(-log_scale);
    double running = 0;
    i64 found = -1;
    for (i64 start = __ldg(a.span + i); start < stop; start += LEAF) {
        const i64 j = start + lane_index();
        const double folded = j < stop ? searcher.folded(j) : infinity();
        double weight = 0;
        if (search.window.inner == GAUSSIAN) {
            const double exponent = searcher.log_weight(j, folded) - log_scale;
            if (exponent > -700) weight = exp(exponent);
        } else if (folded < infinity()) {
            weight = unit * searcher.sample_weight(j) * searcher.compact_weight(root<NORM>(folded, search.window.p) / searcher.radius);
        }
        const unsigned positive = __ballot_sync(ALL_LANES, weight > 0);
        if (!positive) continue;
        for (int step = 1; step < 32; step *= 2) {
            const double earlier = __shfl_up_sync(ALL_LANES, weight, step);
            if (lane_index() >= step) weight += earlier;
        }
        const unsigned reached = positive & __ballot_sync(ALL_LANES, running + weight >= target);
        found = start + (reached ? __ffs(reached) - 1 : 31 - __clz(positive));
        if (reached) break;
        running += __shfl_sync(ALL_LANES, weight, 31);
    }
    if (lane_index() == 0) a.out[i] = found;
}
