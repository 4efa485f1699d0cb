// A warp's walk over the tree of boxes, nearest child first. Sums and nearest neighbours all search this way.
#include "window.cuh"

// Level 0 has an entry for each leaf, and each level above one for every 32 below it, up to at most 32 entries.
// A level of boxes is (2 * dims, entries): the low corners, then the negated high ones. Depth 0 means no tree.
template <class T>
struct Levels {
    i64 depth;
    const T* level[MOST_LEVELS];
};

INLINE i64 entries_at(i64 points, int level) { return ((points - 1) >> (5 * (level + 1))) + 1; }

// The gap along axis k between the interval [low, high] and a box.
INLINE double box_gap(const double* boxes, i64 entries, int dims, i64 box, int k, double low, double high) {
    return greater(0.0, greater(__ldg(boxes + k * entries + box) - high, low + __ldg(boxes + (dims + k) * entries + box)));
}

// The high word of a non-negative number orders it, rounding down.
INLINE unsigned order_key(double x) { return __double2hiint(x); }
INLINE unsigned order_key(float x) { return __float_as_uint(x); }

// Each lane keeps one child of the current node at each level. The warps that share a query or a tile of queries,
// gridDim.y of them and a power of two, take every gridDim.y-th leaf.
struct Walk {
    static constexpr unsigned DONE = 0xffffffffu;
    // A stack with the current level first: indexed by constants only, it stays in registers.
    unsigned keys[MOST_LEVELS] = {};
    i64 points, node;
    int depth, level, leaves_left;
    bool entered;

    INLINE Walk(i64 points, int depth, int most_leaves)
        : points(points), node(depth ? 0 : blockIdx.y), depth(depth), level(depth - 1),
          leaves_left(most_leaves / gridDim.y + 1), entered(true) {}

    INLINE bool stopped_short() const { return leaves_left < 0; }

    // Finds the next leaf whose bound(level, entry) may be within `limit`, which is the same in every lane.
    template <class Bound, class Real>
    INLINE bool next(Bound bound, Real limit, i64& leaf) {
        if (depth == 0) {
            leaf = node;
            node += gridDim.y;
            return leaf * LEAF < points;
        }
        const unsigned limit_key = order_key(limit) + 1u;
        const int lane = lane_index();
        while (true) {
            if (entered) {
                const i64 child = node * LEAF + lane;
                const bool ours = ((lane ^ (blockIdx.y >> (5 * level))) & ((gridDim.y - 1) >> (5 * level)) & 31) == 0;
                keys[0] = ours && child < entries_at(points, level) ? order_key((Real)bound(level, child)) : DONE;
            }
            const unsigned key = keys[0], best = warp_min_bits(key);
            entered = false;
            if (best > limit_key) {
                if (level == depth - 1) return false;
                ++level;
#pragma unroll
                for (int up = 1; up < MOST_LEVELS; ++up) keys[up - 1] = keys[up];
                node /= LEAF;
                continue;
            }
            const int chosen = __ffs(__ballot_sync(ALL_LANES, key == best)) - 1;
            if (lane == chosen) keys[0] = DONE;
            if (level == 0) {
                leaf = node * LEAF + chosen;
                return --leaves_left >= 0;
            }
            node = node * LEAF + chosen;
            --level;
#pragma unroll
            for (int up = MOST_LEVELS - 1; up > 0; --up) keys[up] = keys[up - 1];
            entered = true;
        }
    }
};
