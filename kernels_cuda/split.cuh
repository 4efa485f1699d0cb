// Euclidean searches in float32 alone, for cards whose float64 is slow.
//
// A scaled coordinate is split into a high part, a multiple of 1 / SPLIT_STEPS, and the low rest. Differences of high
// parts are exact, and so is the sum of their squares up to EXACT_BELOW. Only a small remainder is ever rounded.
#include "search.cuh"

constexpr float SPLIT_STEPS = 64, EXACT_BELOW = 4096, LARGEST_HIGH = 262144, CLIPPED = 1e15f;

// `x` is (dims, points), `q` (dims, queries), and `boxes` are the search's, with under 2^32 points.
// `unit` is the scale over the window's divisors.
struct Split {
    const float2 *x, *q;
    Levels<float2> boxes;
    double unit;
};

// Adds the square of a split number to an exact part and a remainder.
INLINE void add_square(float2& sum, float2 u) { sum = {fmaf(u.x, u.x, sum.x), fmaf(u.y, fmaf(2.f, u.x, u.y), sum.y)}; }

template <int D>
struct SplitSearcher : Searcher<EUCLIDEAN, D> {
    const Split& split;
    const float screen_unit;
    float2 held[D ? D : 1];

    INLINE SplitSearcher(const Search& search, const Split& split)
        : Searcher<EUCLIDEAN, D>(search), split(split), screen_unit(D ? 0 : search.screen_unit * split.unit) {
#pragma unroll
        for (int k = 0; k < D; ++k) held[k] = stored(k);
    }

    INLINE float2 stored(int k) const { return __ldg(split.q + k * this->search.queries.count + this->query); }
    INLINE float2 own(int k) const { return D ? held[k] : stored(k); }

    INLINE bool lies_within(float span) const {
        bool within = true;
        for (int k = 0; k < this->dims(); ++k) within &= fabsf(stored(k).x) < span;
        return within;
    }

    // Point j's coordinate less the query's, in its two parts.
    INLINE float2 offset(i64 j, int k, float2 q) const {
        const float2 x = __ldg(split.x + j + k * (i64)(unsigned)this->search.points.count);
        return {x.x - q.x, x.y - q.y};
    }

    INLINE bool next(float limit, i64& j) {
        const auto bound = [this](int level, unsigned entry) {
            const unsigned entries = entries_at(this->search.points.count, level);
            if (D == 0 && this->search.screen.depth) return lift<EUCLIDEAN>(this->screened(level, entries, entry) * screen_unit, 2.f);
            float folded = 0;
#pragma unroll(D ? D : 4)
            for (int k = 0; k < this->dims(); ++k) {
                const float2 low = __ldg(split.boxes.level[level] + (k * entries + entry)), q = own(k);
                const float2 negated_high = __ldg(split.boxes.level[level] + ((this->dims() + k) * entries + entry));
                const float gap = fmaxf(fmaxf((low.x - q.x) + (low.y - q.y), (negated_high.x + q.x) + (negated_high.y + q.y)), 0.f);
                folded = fmaf(gap, gap, folded);
            }
            return folded;
        };
        return this->step(bound, limit * (1 + 1e-6f), j);
    }

    // The squared distance as an exact part and a remainder. The first is infinite for a row that does not count.
    INLINE float2 squared(i64 j) const {
        if (!this->counts(j)) return {endless(), 0};
        float2 sum = {0, 0};
#pragma unroll(D ? D : 4)
        for (int k = 0; k < this->dims(); ++k) add_square(sum, offset(j, k, own(k)));
        return sum;
    }

    // The squared distance with a relative error, which serves distances far below one step too.
    INLINE float rounded(i64 j) const {
        if (!this->counts(j)) return endless();
        float folded = 0;
#pragma unroll(D ? D : 4)
        for (int k = 0; k < this->dims(); ++k) {
            const float2 u = offset(j, k, own(k));
            folded = fmaf(u.x + u.y, u.x + u.y, folded);
        }
        return folded;
    }
};
