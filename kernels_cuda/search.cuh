// One warp, one query, float64: the frame of the careful pass and of the nearest-neighbour search.
//
// Lower bounds on a leaf's distance come from its box in few dimensions. In many, where boxes prune nothing, they
// come from a float32 screen of all the pairs (see reducers.cuh): level l of it is (queries from screen_first on, entries).
#include "keys.cuh"
#include "walk.cuh"

constexpr int SEARCH_WARPS = 4;

struct Search {
    Points points;
    Levels<double> boxes;
    Levels<float> screen;
    i64 screen_first;
    double screen_unit;
    Queries queries;
    Window window;
    Keys keys;
};

template <int NORM, int D>
struct Searcher {
    const Search& search;
    const i64 slot;
    Walk walk;
    i64 query, excluded;
    const double* q;
    double radius;

    INLINE static i64 own_slot(const Search& search) {
        return search.queries.first + blockIdx.x * (i64)SEARCH_WARPS + threadIdx.x / 32;
    }

    INLINE Searcher(const Search& search)
        : search(search), slot(own_slot(search)),
          walk(search.points.count, search.boxes.depth + search.screen.depth, search.queries.most_leaves) {
        query = search.queries.at(slot);
        excluded = search.queries.excluded(query);
        q = search.queries.x + query * dims();
        radius = search.window.radius * (search.queries.radii ? __ldg(search.queries.radii + query) : 1);
    }

    INLINE int dims() const { return D ? D : search.points.dims; }

    // Finds this lane's point j in the next leaf that may hold one within the folded distance `limit`.
    INLINE bool next(double limit, i64& j) {
        const auto bound = [this](int level, i64 entry) {
            const i64 entries = entries_at(search.points.count, level);
            if (D == 0 && search.screen.depth) return lift<NORM>(screened(level, entries, entry) * search.screen_unit, search.window.p);
            double folded = 0;
#pragma unroll(D ? D : 4)
            for (int k = 0; k < dims(); ++k) {
                const double gap = box_gap(search.boxes.level[level], entries, dims(), entry, k, __ldg(q + k), __ldg(q + k));
                folded = fold<NORM>(folded, gap * __ldg(search.window.inverses + k), search.window.p);
            }
            return folded;
        };
        return step(bound, limit, j);
    }

    INLINE float screened(int level, i64 entries, i64 entry) const {
        return __ldg(search.screen.level[level] + (query - search.screen_first) * entries + entry);
    }

    template <class Bound, class Real>
    INLINE bool step(Bound bound, Real limit, i64& j) {
        i64 leaf;
        const bool found = walk.next(bound, limit, leaf);
        if (!found && walk.stopped_short()) search.queries.unfinished[slot] = true;
        j = leaf * LEAF + lane_index();
        return found;
    }

    INLINE bool counts(i64 j) const { return j < search.points.count && j != excluded; }

    INLINE double folded(i64 j) const { return counts(j) ? exact_fold<NORM, D>(search.points, j, q, search.window) : infinity(); }

    // The logarithm of point j's weight under the Gaussian.
    INLINE double log_weight(i64 j, double folded) const {
        double exponent = measure<NORM, GAUSSIAN>(folded, search.window.p) * (-0.5 / (radius * radius));
        if (search.keys.count && folded < infinity()) exponent -= 0.6931471805599453 * search.keys.cost<double>(j, query);
        return search.points.log_weights && folded < infinity() ? exponent + __ldg(search.points.log_weights + j) : exponent;
    }

    // What multiplies a compact profile at point j.
    INLINE double sample_weight(i64 j) const {
        const double weight = search.points.weights ? __ldg(search.points.weights + j) : 1;
        return search.keys.count ? weight * halvings(search.keys.cost<double>(j, query)) : weight;
    }

    // A compact profile at r, in radii.
    INLINE double compact_weight(double r) const {
        const Window& window = search.window;
        return compact_profile(window.inner == 2 ? __dmul_rn(r, r) : r, window.inner, window.outer, window.table);
    }
};
