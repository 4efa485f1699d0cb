// Up to 32 exact nearest neighbours of each query, ordered by distance and then by row.
//
// A warp owns one query. Lane l holds the l-th best so far, so an insertion is a shift across the lanes.
// With SPLIT, a search in float32 first lists all the points that could be among them, if the lanes can hold those.
#include "split.cuh"

// Only neighbours that come after (after_distance[i], after_row[i]) count, if those are given.
// `distances` and `rows` are (queries, stride); this launch fills k columns of them.
struct NearestArgs {
    Search search;
    Split split;
    i64 k, stride;
    const double* after_distance;
    const i64* after_row;
    double* distances;
    i64* rows;
};

// A distance's bits order it, and comparing them takes no float64 unit.
template <class Bits>
struct Ranked {
    Bits distance, row;

    INLINE bool operator<(const Ranked& other) const {
        return (distance < other.distance) | ((distance == other.distance) & (row < other.row));
    }
    INLINE Ranked of_lane(int lane) const { return {__shfl_sync(ALL_LANES, distance, lane), __shfl_sync(ALL_LANES, row, lane)}; }
};

typedef Ranked<i64> Neighbour;
typedef Ranked<unsigned> Candidate;

INLINE Neighbour nobody() { return {__double_as_longlong(infinity()), -1}; }

// A bitonic sort across the lanes. From a `run` of 32 it sorts a sequence that rises and then falls.
template <class Key>
INLINE Key sorted(Key own, int run = 2) {
#pragma unroll 1
    for (; run <= 32; run *= 2)
#pragma unroll 1
        for (int step = run / 2; step; step /= 2) {
            const Key other = own.of_lane(lane_index() ^ step);
            const bool takes_less = !(lane_index() & step) == !(lane_index() & run);
            if ((other < own) == takes_less) own = other;
        }
    return own;
}

// Keeps the best 32 of those held and those offered by the `waiting` lanes. Eight insertions cost as much as a merge.
template <class Key>
INLINE void take_in(Key& held, Key offered, unsigned waiting) {
    if (__popc(waiting) > 8) {
        const Key reversed = sorted(offered).of_lane(31 - lane_index());
        held = sorted(reversed < held ? reversed : held, 32);
        return;
    }
    for (; waiting; waiting &= waiting - 1) {
        const Key candidate = offered.of_lane(__ffs(waiting) - 1), previous = held.of_lane(max(lane_index() - 1, 0));
        if (candidate < held) held = lane_index() > 0 && candidate < previous ? previous : candidate;
    }
}

template <int NORM, int D>
INLINE Neighbour measured(const Searcher<NORM, D>& searcher, i64 j, double folded) {
    const Search& search = searcher.search;
    const double distance = root<NORM>(folded, search.window.p) * (1 / searcher.radius);
    return {__double_as_longlong(distance), search.points.rows ? __ldg(search.points.rows + j) : j};
}

template <int NORM, int D>
INLINE Neighbour by_float64(const NearestArgs& a, Neighbour after) {
    Searcher<NORM, D> searcher(a.search);
    Neighbour held = nobody(), worst = nobody();
    double limit = infinity();
    for (i64 j; searcher.next(limit, j);) {
        const double folded = searcher.folded(j);
        Neighbour offered = folded <= limit && folded < infinity() ? measured(searcher, j, folded) : nobody();
        if (!(after < offered)) offered = nobody();
        const unsigned waiting = __ballot_sync(ALL_LANES, offered < worst);
        if (!waiting) continue;
        take_in(held, offered, waiting);
        worst = held.of_lane(a.k - 1);
        limit = lift<NORM>(__longlong_as_double(worst.distance) * searcher.radius, a.search.window.p) * (1 + 1e-13);
    }
    return held;
}

// Returns whether the list had room for every point that float32 cannot tell from the k-th.
template <int D>
INLINE bool by_float32(const NearestArgs& a, Neighbour after, Neighbour& found) {
    SplitSearcher<D> searcher(a.search, a.split);
    if (!searcher.lies_within(CLIPPED)) return false;
    const auto moved = [&](float distance, float direction) {
        const float doubt = (searcher.dims() + 8) * (1.2e-7f * distance + 2e-9f);
        return lift<EUCLIDEAN>(fmaxf(distance + direction * doubt, 0.f), 2.f);
    };
    const float start = fminf(__longlong_as_double(after.distance) * (searcher.radius * a.split.unit), 1e18f);
    const float before = moved(start, -1), past = a.after_row ? moved(start, 1) : -1;
    const Candidate none = {__float_as_uint(endless()), 0};
    Candidate held = none;
    float limit = 1e38f;
    for (i64 j; searcher.next(limit, j);) {
        const float folded = searcher.rounded(j);
        bool wanted = folded <= limit && folded >= before;
        if (wanted && folded <= past) wanted = after < measured(searcher, j, searcher.folded(j));
        const unsigned waiting = __ballot_sync(ALL_LANES, wanted);
        if (!waiting) continue;
        take_in(held, wanted ? Candidate{__float_as_uint(folded), (unsigned)j} : none, waiting);
        limit = fminf(moved(square_root(__uint_as_float(held.of_lane(a.k - 1).distance)), 1), limit);
    }
    const bool listed = __uint_as_float(held.distance) <= limit;
    if (__all_sync(ALL_LANES, listed)) return false;
    const double folded = listed ? searcher.folded(held.row) : infinity();
    found = sorted(folded < infinity() ? measured(searcher, held.row, folded) : nobody());
    return true;
}

// A walk waits on memory, so warps in flight matter more than registers.
template <int NORM, int D, bool SPLIT>
__global__ __launch_bounds__(32 * SEARCH_WARPS, D && D <= 4 ? 6 : 5) void nearest(const NearestArgs a) {
    const i64 slot = Searcher<NORM, D>::own_slot(a.search);
    if (slot >= a.search.queries.stop) return;
    const i64 i = a.search.queries.at(slot);
    const Neighbour after = a.after_row ? Neighbour{__double_as_longlong(__ldg(a.after_distance + i)), __ldg(a.after_row + i)} : Neighbour{__double_as_longlong(-1), -1};
    Neighbour found;
    bool done = false;
    if constexpr (SPLIT) done = by_float32<D>(a, after, found);
    if (!done) found = by_float64<NORM, D>(a, after);
    if (lane_index() < a.k) {
        a.distances[i * a.stride + lane_index()] = __longlong_as_double(found.distance);
        a.rows[i * a.stride + lane_index()] = found.row;
    }
}
