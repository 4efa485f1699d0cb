// What the kernels for many dimensions do with their distances: sum kernel weights, or screen leaves.
//
// In both kernels a warp meets 32 queries with a leaf of 32 points. A thread has four of the queries, which it shares
// with three neighbouring lanes, and is handed its points two at a time.
#include "keys.cuh"

constexpr int ROWS = 4, MOST_WINDOWS = 4;

// `columns` is (C, padded_points) in Real: the weights, then weights times values, zero in the padding.
// `slack` (queries) is the error of a measure near one for sums, and of a distance for the screen.
// Sums add into `out` (B * C + 1, queries), whose last row is the weight inside a compact window.
// The screen fills `out` (queries of this launch, leaves), in float32.
struct Reduction {
    Points points;
    Queries queries;
    Window window;
    Keys keys;
    const void* columns;
    const double* slack;
    i64 padded_points;
    double shrink, narrowing[MOST_WINDOWS];
    void* out;
};

template <class Real>
struct alignas(2 * sizeof(Real)) Two {
    Real of[2];
};

INLINE Two<float> load_two(const float* address) {
    const float2 two = __ldg((const float2*)address);
    return {{two.x, two.y}};
}
INLINE Two<double> load_two(const double* address) { return {{__ldg(address), __ldg(address + 1)}}; }

template <class T, class Combine>
INLINE T over_four_lanes(T x, Combine combine) {
    x = combine(x, __shfl_xor_sync(ALL_LANES, x, 1));
    return combine(x, __shfl_xor_sync(ALL_LANES, x, 2));
}

template <class Real, int INNER, int OUTER, int NORM, int B, int C, bool EXCLUDES, bool KEYED>
struct Summer {
    static constexpr bool COMPACT = INNER != GAUSSIAN, STEP = COMPACT && INNER != TABLE && OUTER == 0;
    const Reduction& a;
    const i64 first_row;
    const int row_step;
    Real part[ROWS][B][C] = {}, inside[ROWS] = {}, band[ROWS], narrowing[B];
    double total[ROWS][B][C] = {};
    i64 excluded[ROWS];
    int leaves = 0;

    INLINE i64 query(int r) const { return min(first_row + r * row_step, a.queries.stop - 1); }

    INLINE Summer(const Reduction& a, i64 first_row, int row_step) : a(a), first_row(first_row), row_step(row_step) {
        for (int r = 0; r < ROWS; ++r) {
            band[r] = COMPACT ? __ldg(a.slack + query(r)) : 0;
            excluded[r] = EXCLUDES ? a.queries.excluded(query(r)) : -1;
        }
        for (int b = 0; b < B; ++b) narrowing[b] = INNER == GAUSSIAN || INNER == 2 ? a.narrowing[b] * a.narrowing[b] : a.narrowing[b];
    }

    // Bit 2 r + e says whether a step holds that pair. One loop decides those near the edge: copies would take long to compile.
    INLINE unsigned within_step(i64 j, const Real (&folded)[ROWS][2]) const {
        unsigned within = 0, doubtful = 0;
#pragma unroll
        for (int pair = 0; pair < 2 * ROWS; ++pair) {
            const Real measured = measure<NORM, INNER>(folded[pair / 2][pair % 2], (Real)a.window.p);
            if (measured < 1 - band[pair / 2]) within |= 1 << pair;
            else if (measured <= 1 + band[pair / 2]) doubtful |= 1 << pair;
        }
#pragma unroll 1
        for (; doubtful; doubtful &= doubtful - 1) {
            const int pair = __ffs(doubtful) - 1;
            within |= is_inside<NORM>(a.points, j + pair % 2, a.queries.x + query(pair / 2) * a.points.dims, a.window) << pair;
        }
        return within;
    }

    INLINE void add(i64 j, const Real (&folded)[ROWS][2]) {
        const unsigned within = STEP ? within_step(j, folded) : 0;
        Two<Real> columns[C];
#pragma unroll
        for (int c = 0; c < C; ++c) columns[c] = load_two((const Real*)a.columns + c * a.padded_points + j);
#pragma unroll
        for (int r = 0; r < ROWS; ++r)
#pragma unroll
            for (int e = 0; e < 2; ++e) {
                Real measured = !STEP ? measure<NORM, INNER>(folded[r][e], (Real)a.window.p) : within >> (2 * r + e) & 1 ? 0 : 2;
                if (EXCLUDES && j + e == excluded[r]) measured = (Real)infinity();
                if (COMPACT && !STEP && measured < 1 + band[r]) inside[r] += columns[0].of[e];
                const Real cost = KEYED ? a.keys.template cost<Real>(min(j + e, a.points.count - 1), query(r)) : 0;
#pragma unroll
                for (int b = 0; b < B; ++b) {
                    const Real narrowed = B == 1 ? measured : measured * narrowing[b];
                    const Real weight = KEYED ? keyed_profile<INNER, OUTER>(narrowed, cost, a.window.table) : profile<INNER, OUTER>(narrowed, a.window.table);
#pragma unroll
                    for (int c = 0; c < C; ++c) part[r][b][c] = fma(weight, columns[c].of[e], part[r][b][c]);
                }
            }
    }

    INLINE void end_leaf(i64) {}

    INLINE void end_stage() {
        if (++leaves % 4 == 0) flush();
    }

    INLINE void flush() {
#pragma unroll
        for (int r = 0; r < ROWS; ++r)
#pragma unroll
            for (int b = 0; b < B; ++b)
#pragma unroll
                for (int c = 0; c < C; ++c) {
                    total[r][b][c] += part[r][b][c];
                    part[r][b][c] = 0;
                }
    }

    INLINE void add_out(int r, int row, double value) {
        value = over_four_lanes(value, [](double x, double y) { return x + y; });
        if (threadIdx.x % 4 == 0 && first_row + r * row_step < a.queries.stop)
            atomicAdd((double*)a.out + row * a.queries.count + query(r), value);
    }

    INLINE void finish() {
        flush();
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
#pragma unroll
            for (int b = 0; b < B; ++b)
#pragma unroll
                for (int c = 0; c < C; ++c) add_out(r, b * C + c, total[r][b][c]);
            if (COMPACT) add_out(r, B * C, inside[r]);
        }
    }
};

// A Gaussian's sums from exponents in two parts, the first exact. Taking a whole number near the least so far off that
// part leaves little to round, and keeps the weights in float32's range. The last row of `out` bounds the heaviest pair.
template <int C, bool EXCLUDES>
struct ShiftedSummer : Summer<float, GAUSSIAN, 0, EUCLIDEAN, 1, C, EXCLUDES, false> {
    using Plain = Summer<float, GAUSSIAN, 0, EUCLIDEAN, 1, C, EXCLUDES, false>;
    float shift[ROWS] = {1000, 1000, 1000, 1000};

    INLINE ShiftedSummer(const Reduction& a, i64 first_row, int row_step) : Plain(a, first_row, row_step) {}

    INLINE void rescale(int r, double factor) {
#pragma unroll
        for (int c = 0; c < C; ++c) {
            this->total[r][0][c] = (this->total[r][0][c] + this->part[r][0][c]) * factor;
            this->part[r][0][c] = 0;
        }
    }

    INLINE void add(i64 j, const float (&exact)[ROWS][2], const float (&rest)[ROWS][2]) {
        float exponents[ROWS][2];
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const auto shifted = [&] {
#pragma unroll
                for (int e = 0; e < 2; ++e)
                    exponents[r][e] = EXCLUDES && j + e == this->excluded[r] ? endless() : (exact[r][e] - shift[r]) + rest[r][e];
                return fminf(exponents[r][0], exponents[r][1]);
            };
            if (const float least = shifted(); least < -4) {
                const float fall = fminf(floorf(-least), shift[r]);
                rescale(r, power_of_two(-fall));
                shift[r] -= fall;
                shifted();
            }
        }
        Plain::add(j, exponents);
    }

    INLINE void finish() {
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            rescale(r, power_of_two(-shift[r]));
            this->add_out(r, C, power_of_two(4 - shift[r]));
        }
        Plain::finish();
    }
};

// Writes a lower bound on each query's distance to each leaf, for the search to use in place of boxes.
template <int NORM>
struct Screener {
    const Reduction& a;
    const i64 row, leaves;
    float least[ROWS], slack;

    // Each of the four lanes writes one of their four queries.
    INLINE Screener(const Reduction& a, i64 first_row, int row_step)
        : a(a), row(first_row + threadIdx.x % 4 * row_step), leaves((a.points.count + LEAF - 1) / LEAF) {
        slack = __ldg(a.slack + min(row, a.queries.stop - 1));
        for (int r = 0; r < ROWS; ++r) least[r] = 3e38f;
    }

    INLINE void add(i64, const float (&folded)[ROWS][2]) {
#pragma unroll
        for (int r = 0; r < ROWS; ++r) least[r] = fminf(least[r], fminf(folded[r][0], folded[r][1]));
    }

    INLINE void end_leaf(i64 leaf) {
        float own = 0;
#pragma unroll
        for (int r = 0; r < ROWS; ++r) {
            const float folded = over_four_lanes(least[r], [](float x, float y) { return fminf(x, y); });
            if (threadIdx.x % 4 == r) own = folded;
            least[r] = 3e38f;
        }
        const float distance = root<NORM>(fmaxf(own, 0.f), (float)a.window.p) * (float)a.shrink - slack;
        if (row < a.queries.stop && leaf < leaves) ((float*)a.out)[(row - a.queries.first) * leaves + leaf] = fmaxf(distance, 0.f);
    }

    INLINE void end_stage() {}
    INLINE void finish() {}
};

// The blocks that share a tile of queries each take one stretch of the stages.
struct Stages {
    i64 first, stop;

    INLINE Stages(i64 count) : first(count * blockIdx.y / gridDim.y), stop(count * (blockIdx.y + 1) / gridDim.y) {}
};
