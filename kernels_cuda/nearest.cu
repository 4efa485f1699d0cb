// Up to 32 exact nearest neighbours of each query, ordered by distance and then by row.
//
// A warp owns one query. Lane l holds the l-th best so far, so an insertion is a shift across the lanes.
#include "search.cuh"

// Only neighbours that come after (after_distance[i], after_row[i]) count, if those are given.
// `distances` and `rows` are (queries, stride); this launch fills k columns of them.
struct NearestArgs {
    Search search;
    i64 k, stride;
    const double* after_distance;
    const i64* after_row;
    double* distances;
    i64* rows;
};

struct Neighbour {
    double distance;
    i64 row;

    INLINE bool operator<(const Neighbour& other) const {
        return distance < other.distance || (distance == other.distance && row < other.row);
    }
    INLINE Neighbour of_lane(int lane) const {
        return {__shfl_sync(ALL_LANES, distance, lane), __shfl_sync(ALL_LANES, row, lane)};
    }
};

// A bitonic sort across the lanes.
INLINE Neighbour sorted(Neighbour own) {
    for (int run = 2; run <= 32; run *= 2)
        for (int step = run / 2; step; step /= 2) {
            const Neighbour other = own.of_lane(lane_index() ^ step);
            const bool takes_less = !(lane_index() & step) == !(lane_index() & run);
            if (takes_less ? other < own : own < other) own = other;
        }
    return own;
}

template <int NORM, int D>
__global__ __launch_bounds__(32 * SEARCH_WARPS) void nearest(const NearestArgs a) {
    const Search& search = a.search;
    if (Searcher<NORM, D>::own_slot(search) >= search.queries.stop) return;
    Searcher<NORM, D> searcher(search);
    const int lane = lane_index();
    const i64 i = searcher.query;
    const Neighbour none = {infinity(), -1};
    const Neighbour after = a.after_row ? Neighbour{__ldg(a.after_distance + i), __ldg(a.after_row + i)} : Neighbour{-1, -1};
    const double per_radius = 1 / searcher.radius;
    Neighbour held = none, worst = none;
    double limit = infinity();
    bool empty = true;
    for (i64 j; searcher.next(limit, j);) {
        const double folded = searcher.folded(j);
        Neighbour offered = none;
        if (folded <= limit && folded < infinity()) {
            offered = {root<NORM>(folded, search.window.p) * per_radius, search.points.rows ? __ldg(search.points.rows + j) : j};
            if (!(after < offered)) offered = none;
        }
        unsigned waiting = __ballot_sync(ALL_LANES, offered < worst);
        if (!waiting) continue;
        // Most of the first leaf would be inserted, one by one.
        if (empty) {
            held = sorted(offered);
            worst = held.of_lane(a.k - 1);
            waiting = empty = false;
        }
        while (waiting) {
            const Neighbour candidate = offered.of_lane(__ffs(waiting) - 1), previous = held.of_lane(max(lane - 1, 0));
            if (candidate < held) held = lane > 0 && candidate < previous ? previous : candidate;
            worst = held.of_lane(a.k - 1);
            waiting &= (waiting - 1) & __ballot_sync(ALL_LANES, offered < worst);
        }
        limit = lift<NORM>(worst.distance * searcher.radius, search.window.p) * (1 + 1e-13);
    }
    if (lane < a.k) {
        a.distances[i * a.stride + lane] = held.distance;
        a.rows[i * a.stride + lane] = held.row;
    }
}
