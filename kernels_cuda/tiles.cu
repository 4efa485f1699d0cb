// The fast pass in few dimensions: sums[b][t][i] += sum_j w_j v_j K(||x_j - q_i|| / h_b) (a product of u_k).
//
// A warp owns 32 * R neighbouring queries, R to a lane, and walks the tree for the leaves that matter to them.
// Each leaf passes through shared memory, re-centred on the warp's box in float64 before the cast to Real, so
// accuracy does not depend on where the data lie. Four leaves are summed in Real, then added to doubles.
// Lanes past the last query repeat it: they still stage points and must reach each barrier.
#include "keys.cuh"
#include "walk.cuh"

constexpr int WARPS = 4, MOST_COLUMNS = 8, MOST_WINDOWS = 4;

// A warp expands if its queries' squared offsets are below `expand_within`. `narrowing[b]` is h / h_b.
// `columns` names the staged value columns, 0 for ones. `error` is (B, queries).
struct TileArgs {
    Points points;
    Levels<double> boxes;
    Queries queries;
    Keys keys;
    Window window;
    double skip_share, expand_within, narrowing[MOST_WINDOWS];
    i64 columns[MOST_COLUMNS];
    double *sums, *error;
};

// A term's lowest hexadecimal digit is its staged column. Each further digit is an axis, counted from one.
template <int... TERMS>
INLINE constexpr int column_count() {
    int most = 0;
    ((most = TERMS % 16 > most ? TERMS % 16 : most), ...);
    return most + 1;
}

template <int AXES, class Real>
INLINE Real times_axes(Real weight, const Real* u) {
    if constexpr (AXES == 0) return weight;
    else return times_axes<AXES / 16>(weight * u[AXES % 16 - 1], u);
}

template <int AXES>
INLINE constexpr double axis_units(double unit) {
    if constexpr (AXES == 0) return 1;
    else return axis_units<AXES / 16>(unit) / unit;
}

// How a leaf's pairs are computed. EXPANDED uses 2 q.x - |x|^2, half the arithmetic, where the warp's box is small.
// CHECKED looks at each pair, for a left-out row or a step's edge.
enum Form { PLAIN, EXPANDED, CHECKED };

// How much of a leaf the warp's windows hold.
enum Reach { NONE, SOME, ALL };

// One warp's queries and sums, under K keys of which the first TABLED have tables.
// With RADII the frame is in units of the widest query's radius, and each query narrows its own window.
// All its methods are inlined, so its arrays stay in registers.
template <class Real, int INNER, int OUTER, int NORM, int D, int R, int B, bool RADII, int K, int TABLED, int... TERMS>
struct Tile {
    static constexpr int T = sizeof...(TERMS), C = column_count<TERMS...>();
    static constexpr bool COMPACT = INNER != GAUSSIAN, STEP = COMPACT && INNER != TABLE && OUTER == 0;
    static constexpr bool MOMENTS = ((TERMS >= 16) || ...);
    static constexpr bool MAY_EXPAND = !COMPACT && NORM == EUCLIDEAN && B == 1 && !RADII && !MOMENTS && D > 1;
    // Inside it, such a window is a quadratic, so a leaf that all the warp's windows hold counts by its moments alone.
    static constexpr bool BY_MOMENTS = INNER == 2 && OUTER <= 1 && NORM == EUCLIDEAN && B == 1 && !K && !MOMENTS && D <= 3 && C <= 2;
    static constexpr int WIDTH = (D + C + MAY_EXPAND + 3) / 4 * 4;
    static constexpr double UNIT = COMPACT ? 1 : GAUSSIAN_UNIT;
    // A Gaussian's weight is dropped below 2^-FARTHEST. Coordinates stop where their powers would overflow.
    static constexpr float FARTHEST = is_single<Real>() ? 100 : 900, EPSILON = roundoff<Real>() * (NORM == GENERAL ? 2.5f : 1);
    static constexpr Real LARGEST = NORM == GENERAL ? 1e6 : 1e15;
    enum { LOW, HIGH, CENTRE, SCALE };

    const TileArgs& a;
    Real (&staged)[LEAF][WIDTH];
    int (&staged_keys)[LEAF][K ? K : 1];
    double (&frame)[4][D];
    const i64 first_slot;
    const int lane;
    const Real p;
    // `offset` is a query's distance from the centre, `band` the error of a measure near one, `cut` the folded
    // distance past which the query needs no point.
    Real q[R][D], offset[R], band[R], cut[R], shift[R], narrowings[RADII ? R : B];
    double widest_radius = 1;
    i64 excluded[R];
    int keys[R][K ? K : 1];
    Real if_equal[K ? K : 1], if_different[K ? K : 1];
    bool expand;
    Real part[R][B][T] = {}, inside[R] = {}, visited = 0;
    double total[R][B][T] = {};
    // Of this lane's points in such leaves: the sums of 1, of each coordinate, and of the squared length.
    Compensated<Real> moments[C][D + 2];

    INLINE Tile(const TileArgs& a, Real (&staged)[LEAF][WIDTH], int (&staged_keys)[LEAF][K ? K : 1], double (&frame)[4][D], i64 first_slot)
        : a(a), staged(staged), staged_keys(staged_keys), frame(frame), first_slot(first_slot), lane(lane_index()), p(a.window.p) {
        find_frame();
        load_queries();
        load_keys();
    }

    INLINE i64 query(int r) const { return a.queries.at(min(first_slot + r * 32 + lane, a.queries.stop - 1)); }

    INLINE double times_narrower(int r, int b) const { return RADII ? widest_radius / __ldg(a.queries.radii + query(r)) : a.narrowing[b]; }
    INLINE Real narrowing(int r, int b) const { return RADII ? narrowings[r] : B == 1 ? 1 : narrowings[b]; }

    INLINE Real recentred(double x, int k) const { return clamp((Real)((x - frame[CENTRE][k]) * frame[SCALE][k]), -LARGEST, +LARGEST); }

    INLINE void find_frame() {
        if (RADII) {
            double radius = 0;
            for (int r = 0; r < R; ++r) radius = greater(radius, __ldg(a.queries.radii + query(r)));
            widest_radius = warp_max(radius);
        }
        for (int k = 0; k < D; ++k) {
            double low = infinity(), high = -infinity();
            for (int r = 0; r < R; ++r) {
                const double x = __ldg(a.queries.x + query(r) * D + k);
                low = lesser(low, x);
                high = greater(high, x);
            }
            low = warp_min(low);
            high = warp_max(high);
            if (lane == 0) {
                frame[LOW][k] = low;
                frame[HIGH][k] = high;
                frame[CENTRE][k] = low / 2 + high / 2;
                frame[SCALE][k] = UNIT * __ldg(a.window.inverses + k) / (a.window.radius * widest_radius);
            }
        }
        __syncwarp();
    }

    INLINE void load_queries() {
        Real widest = 0;
#pragma unroll
        for (int r = 0; r < R; ++r) {
            Real folded = 0;
#pragma unroll
            for (int k = 0; k < D; ++k) {
                q[r][k] = recentred(__ldg(a.queries.x + query(r) * D + k), k);
                folded = fold<NORM>(folded, q[r][k], p);
            }
            offset[r] = root<NORM>(folded, p);
            const Real slack = EPSILON * (2 * offset[r] + 3 + D);
            band[r] = offset[r] < LARGEST / 2 ? slack * (2 + slack) : (Real)infinity();
            cut[r] = lift<NORM>(COMPACT ? 1 + band[r] : square_root((Real)FARTHEST), p);
            excluded[r] = a.queries.excluded(query(r));
            shift[r] = folded;
            widest = fmax(widest, folded);
        }
        expand = MAY_EXPAND && __all_sync(ALL_LANES, widest < (Real)a.expand_within);
#pragma unroll
        for (int r = 0; r < R; ++r) shift[r] = expand ? shift[r] : 0;
#pragma unroll
        for (int e = 0; e < (RADII ? R : B); ++e) {
            const double times = lesser(times_narrower(e, e), 1e12);
            narrowings[e] = INNER == GAUSSIAN || INNER == 2 ? times * times : times;
        }
    }

    INLINE void load_keys() {
#pragma unroll
        for (int k = 0; k < K; ++k) {
            if_equal[k] = a.keys.rule(k, 0);
            if_different[k] = a.keys.rule(k, 1);
#pragma unroll
            for (int r = 0; r < R; ++r) keys[r][k] = __ldg(a.keys.of_queries + query(r) * K + k);
        }
    }

    INLINE Real key_cost(int j, int r) const {
        Real total = 0;
#pragma unroll
        for (int k = 0; k < K; ++k) {
            const int of_row = staged_keys[j][k];
            const Real cost = k < TABLED ? a.keys.template listed<Real>(of_row + keys[r][k]) : of_row == keys[r][k] ? if_equal[k] : if_different[k];
            total = k ? total + cost : cost;
        }
        return total;
    }

    INLINE double box_bound(int level, i64 box) const {
        double folded = 0;
#pragma unroll
        for (int k = 0; k < D; ++k) {
            const double gap = box_gap(a.boxes.level[level], entries_at(a.points.count, level), D, box, k, frame[LOW][k], frame[HIGH][k]);
            folded = fold<NORM>(folded, gap * frame[SCALE][k], a.window.p);
        }
        return folded;
    }

    // A warp of scattered queries has a large box, so ask each query too. Lane k converts corner coordinate k.
    INLINE Reach reach_of(i64 leaf) const {
        const int row = min(lane, 2 * D - 1);
        const double stored = __ldg(a.boxes.level[0] + row * entries_at(a.points.count, 0) + leaf);
        const Real corner = recentred(row < D ? stored : -stored, row % D);
        Real folded[R] = {}, farthest[R] = {};
#pragma unroll
        for (int k = 0; k < D; ++k) {
            const Real low = __shfl_sync(ALL_LANES, corner, k), high = __shfl_sync(ALL_LANES, corner, D + k);
#pragma unroll
            for (int r = 0; r < R; ++r) {
                folded[r] = fold<NORM>(folded[r], q[r][k] - clamp(q[r][k], low, high), p);
                if (BY_MOMENTS) farthest[r] = fold<NORM>(farthest[r], greater(q[r][k] - low, high - q[r][k]), p);
            }
        }
        bool needed = false, held = BY_MOMENTS;
#pragma unroll
        for (int r = 0; r < R; ++r) {
            needed |= folded[r] <= cut[r];
            held &= farthest[r] < 1 - 2 * band[r] && excluded[r] >> 5 != leaf;
        }
        return BY_MOMENTS && __all_sync(ALL_LANES, held) ? ALL : __any_sync(ALL_LANES, needed) ? SOME : NONE;
    }

    INLINE bool holds_excluded(i64 leaf) const {
        bool held = false;
#pragma unroll
        for (int r = 0; r < R; ++r) held |= excluded[r] >> 5 == leaf;
        return __any_sync(ALL_LANES, held);
    }

    INLINE void read_amounts(i64 leaf, i64 j, Real* amounts) const {
        amounts[0] = leaf * LEAF + lane > j ? 0 : a.points.weights ? (Real)__ldg(a.points.weights + j) : 1;
#pragma unroll
        for (int c = 1; c < C; ++c) amounts[c] = amounts[0] * (Real)__ldg(a.points.values + (a.columns[c] - 1) * a.points.count + j);
    }

    INLINE void add_moments(i64 leaf, i64 j, const double (&coordinates)[D]) {
        Real amounts[C], powers[D + 2] = {1};
        read_amounts(leaf, j, amounts);
#pragma unroll
        for (int k = 0; k < D; ++k) {
            powers[1 + k] = recentred(coordinates[k], k);
            powers[1 + D] = fma(powers[1 + k], powers[1 + k], powers[1 + D]);
        }
#pragma unroll
        for (int e = 0; e < C * (D + 2); ++e) moments[e % C][e / C].add(amounts[e % C] * powers[e / C]);
    }

    // 1 - |x - q|^2 = 1 - |x|^2 + q.(2 x - q).
    INLINE void flush_moments() {
        double all[C][D + 2];
#pragma unroll
        for (int e = 0; e < C * (D + 2); ++e) all[e % C][e / C] = warp_sum((double)moments[e % C][e / C].sum);
#pragma unroll
        for (int r = 0; r < R; ++r) {
            const auto weighed = [&](const double (&sums)[D + 2]) {
                double sum = OUTER ? sums[0] - sums[1 + D] : sums[0];
#pragma unroll
                for (int k = 0; OUTER && k < D; ++k) sum += q[r][k] * (2 * sums[1 + k] - q[r][k] * sums[0]);
                return sum;
            };
            int t = 0;
            ((total[r][0][t++] += weighed(all[TERMS % 16])), ...);
            if (!STEP) inside[r] += 2 * all[0][0];
        }
    }

    // Puts this lane's point j of the leaf in shared memory: coordinates, weight, weighted values, squared length.
    INLINE void stage(i64 leaf, i64 j, const double (&coordinates)[D], bool expanded) {
        Real x[WIDTH] = {}, squares = 0;
#pragma unroll
        for (int k = 0; k < D; ++k) {
            x[k] = recentred(coordinates[k], k);
            squares = fma(x[k], x[k], squares);
            if (expanded) x[k] *= -2;
        }
        if (MAY_EXPAND) x[WIDTH - 1] = squares;
        read_amounts(leaf, j, x + D);
        visited += x[D];
        __syncwarp();
#pragma unroll
        for (int k = 0; k < K; ++k) {
            const int key = __ldg(a.keys.of_rows + j * K + k);
            staged_keys[lane][k] = k < TABLED ? a.keys.line(k, key) : key;
        }
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) staged[lane][k] = x[k];
        __syncwarp();
    }

    template <int FORM>
    INLINE void add_leaf(i64 leaf) {
#pragma unroll(FORM == CHECKED || !is_single<Real>() || NORM == GENERAL ? 1 : R * B * T <= 8 ? 8 : 2)
        for (int j = 0; j < LEAF; ++j) {
            Real x[WIDTH];
#pragma unroll
            for (int k = 0; k < WIDTH; ++k) x[k] = staged[j][k];
#pragma unroll
            for (int r = 0; r < R; ++r) {
                Real u[D], folded = FORM == EXPANDED ? x[WIDTH - 1] : FORM == CHECKED && MAY_EXPAND ? -shift[r] : 0;
#pragma unroll
                for (int k = 0; k < D; ++k) {
                    u[k] = x[k] - q[r][k];
                    folded = FORM == EXPANDED ? fma(x[k], q[r][k], folded) : fold<NORM>(folded, u[k], p);
                }
                Real measured = measure<NORM, INNER>(folded, p);
                if (STEP && fabs(measured - 1) <= band[r])
                    measured = is_inside<NORM>(a.points, leaf * LEAF + j, a.queries.x + query(r) * D, a.window) ? 0 : 2;
                if (FORM == CHECKED && leaf * LEAF + j == excluded[r]) measured = (Real)infinity();
                if (COMPACT && !STEP && measured < 1 + band[r]) inside[r] += x[D];
                const Real cost = key_cost(j, r);
#pragma unroll
                for (int b = 0; b < B; ++b) {
                    const Real narrowed = measured * narrowing(r, b);
                    const Real weight = K ? keyed_profile<INNER, OUTER>(narrowed, cost, a.window.table) : profile<INNER, OUTER>(narrowed, a.window.table);
                    int t = 0;
                    ((part[r][b][t] = fma(times_axes<TERMS / 16>(weight, u), x[D + TERMS % 16], part[r][b][t]), ++t), ...);
                }
            }
        }
    }

    INLINE void flush() {
#pragma unroll
        for (int r = 0; r < R; ++r)
#pragma unroll
            for (int b = 0; b < B; ++b)
#pragma unroll
                for (int t = 0; t < T; ++t) {
                    total[r][b][t] += part[r][b][t];
                    part[r][b][t] = 0;
                }
    }

    // Returns the warp's folded distance past which points, all together, cannot matter beside the totals so far.
    INLINE double tighten(float log_allowance) {
        float farthest = 0;
#pragma unroll
        for (int r = 0; r < R; ++r) {
            float squared = 0;
#pragma unroll
            for (int b = 0; b < B; ++b) {
                // A double's exponent field is its logarithm, rounded down.
                const float log_total = (__double2hiint(total[r][b][0]) >> 10) / 1024.f - 1023 - (float)shift[r];
                squared = fmaxf(squared, fminf(log_allowance - log_total, FARTHEST) / (float)narrowing(r, b));
            }
            cut[r] = lift<NORM>((Real)fast_sqrt(squared), p);
            farthest = fmaxf(farthest, squared);
        }
        return (double)lift<NORM>((Real)fast_sqrt(__uint_as_float(~warp_min_bits(~__float_as_uint(farthest)))), p);
    }

    INLINE double error_estimate(int r, int b, double sum, int leaves) const {
        // The rounding of 128 additions, which does not average out where points are tied.
        double error = sum * (32 * roundoff<Real>());
        const float off = offset[r] * times_narrower(r, b);
        // The offsets in a moment are rounded even where the weights are exact.
        if (MOMENTS) error += sum * (2 * EPSILON * off);
        if (COMPACT) {
            error += inside[r] * (double)(band[r] * narrowing(r, b)) * (INNER == TABLE ? 2 : 0.25f * INNER * OUTER);
            if (!STEP && band[r] > 0.01f) error = infinity();
            if ((K || a.points.weights) && is_single<Real>()) error += leaves * (LEAF * 1e-37);
            // A cost is rounded too, by the more the less the pairs weigh.
            if (K && sum > 0) error += sum * (2 * EPSILON * fmaxf((float)(log2((double)visited) - log2(sum)), 1.f));
            return error;
        }
        // Weights below this are lost to underflow, or to the cut at FARTHEST. A moment weighs them more.
        const double floor = blockIdx.y ? 0 : a.points.count * exp2(-(double)FARTHEST) * (MOMENTS ? 4 * FARTHEST * FARTHEST : 1);
        // By Jensen's inequality the pairs' mean measure is at most log2(visited weight / sum).
        const float far = sqrtf(clamp((float)(log2((double)visited) - log2(sum)), 0.f, +FARTHEST));
        const float rounding = expand ? (0.8f + D / 50.f) * ((off + far) * (off + far) + off * off) : far * (1.2f * off + (1 + D / 10.f) * far);
        error += sum * (EPSILON * rounding + a.skip_share) + floor;
        // Past a percent the sum is no guide to its own error.
        return EPSILON * off > 3e-4f || !(band[r] < 1) || narrowing(r, b) > 1e20f ? infinity() : error;
    }

    INLINE void write(int leaves, bool stopped_short) {
        visited = warp_sum(visited);
#pragma unroll
        for (int r = 0; r < R; ++r) {
            if (first_slot + r * 32 + lane >= a.queries.stop) break;
            if (stopped_short) a.queries.unfinished[first_slot + r * 32 + lane] = true;
            const double scale = MAY_EXPAND ? halvings(shift[r]) : 1;
#pragma unroll
            for (int b = 0; b < B; ++b) {
                const double sum = total[r][b][0] * scale, error = error_estimate(r, b, sum, leaves);
                const i64 m = a.queries.count, i = query(r);
                if (error != 0) atomicAdd(a.error + b * m + i, error);
                const double unit = RADII ? UNIT / times_narrower(r, b) : UNIT;
                int t = 0;
                if (sum != 0) ((atomicAdd(a.sums + (b * T + t) * m + i, total[r][b][t] * scale * axis_units<TERMS / 16>(unit)), ++t), ...);
            }
        }
    }
};

template <class Real, int INNER, int OUTER, int NORM, int D, int R, int B, bool RADII, int K, int TABLED, int... TERMS>
__global__ __launch_bounds__(32 * WARPS) void tile_sums(const TileArgs a) {
    using Own = Tile<Real, INNER, OUTER, NORM, D, R, B, RADII, K, TABLED, TERMS...>;
    __shared__ __align__(16) Real staged[WARPS][LEAF][Own::WIDTH];
    __shared__ int staged_keys[WARPS][LEAF][K ? K : 1];
    __shared__ double frames[WARPS][4][D];
    const int warp = threadIdx.x / 32;
    const i64 first_slot = a.queries.first + (blockIdx.x * (i64)WARPS + warp) * (32 * R);
    if (first_slot >= a.queries.stop) return;
    Own tile(a, staged[warp], staged_keys[warp], frames[warp], first_slot);

    // All the points together, each weighing less than skip_share * total / total_weight, cannot matter.
    const float log_allowance = __log2f((float)(a.points.total_weight / a.skip_share));
    const auto bound = [&](int level, i64 box) { return tile.box_bound(level, box); };
    Walk walk(a.points.count, a.boxes.depth, a.queries.most_leaves);
    double limit = Own::COMPACT ? 1 : lift<NORM>(sqrt((double)Own::FARTHEST), a.window.p);
    int leaves = 0, whole = 0;
    for (i64 leaf; walk.next(bound, limit, leaf);) {
        const i64 j = min(leaf * LEAF + tile.lane, a.points.count - 1);
        double coordinates[D];
#pragma unroll
        for (int k = 0; k < D; ++k) coordinates[k] = __ldg(a.points.x + j * a.points.row_step + k * a.points.axis_step);
        const Reach reach = a.boxes.depth && !tile.expand ? tile.reach_of(leaf) : SOME;
        if (Own::BY_MOMENTS && reach == ALL) tile.add_moments(leaf, j, coordinates), ++whole;
        if (reach != SOME) continue;
        const bool checked = Own::STEP || (a.queries.exclude && tile.holds_excluded(leaf));
        const bool expanded = tile.expand && !checked;
        tile.stage(leaf, j, coordinates, expanded);
        if (checked) tile.template add_leaf<CHECKED>(leaf);
        else if (Own::MAY_EXPAND && expanded) tile.template add_leaf<EXPANDED>(leaf);
        else if (!Own::STEP) tile.template add_leaf<PLAIN>(leaf);
        if (++leaves % 4 == 0) {
            tile.flush();
            if (!Own::COMPACT && a.boxes.depth && (leaves <= 16 || leaves % 32 == 0)) limit = tile.tighten(log_allowance);
        }
    }
    tile.flush();
    if constexpr (Own::BY_MOMENTS) tile.flush_moments();
    tile.write(leaves + whole, walk.stopped_short());
}
