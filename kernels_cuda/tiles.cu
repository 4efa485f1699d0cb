// The fast pass in few dimensions: sums[b][t][i] += sum_j w_j v_j K(||x_j - q_i|| / h_b) (a product of u_k).
//
// A warp owns 32 * R neighbouring queries, R to a lane, and walks the tree for the leaves that matter to them.
// Each leaf passes through shared memory, re-centred on the warp's box in float64 before the cast to Real, so
// accuracy does not depend on where the data lie. Four leaves are summed in Real, then added to doubles.
// Lanes past the last query repeat it: they still stage points and must reach each barrier.
#include "walk.cuh"

constexpr int WARPS = 4, MOST_COLUMNS = 8, MOST_WINDOWS = 4;

// A warp expands if its queries' squared offsets are below `expand_within`. `narrowing[b]` is h / h_b.
// `columns` names the staged value columns, 0 for ones. `error` is (B, queries).
struct TileArgs {
    Points points;
    Levels<double> boxes;
    Queries queries;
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

template <class Real, int INNER, int OUTER, int NORM, int D, int R, int B, int... TERMS>
__global__ __launch_bounds__(32 * WARPS) void tile_sums(const TileArgs a) {
    constexpr int T = sizeof...(TERMS), C = column_count<TERMS...>();
    constexpr bool COMPACT = INNER != GAUSSIAN, STEP = COMPACT && INNER != TABLE && OUTER == 0;
    constexpr bool MOMENTS = ((TERMS >= 16) || ...);
    constexpr bool MAY_EXPAND = !COMPACT && NORM == EUCLIDEAN && B == 1 && !MOMENTS && D > 1;
    constexpr int WIDTH = (D + C + MAY_EXPAND + 3) / 4 * 4;
    constexpr double UNIT = COMPACT ? 1 : GAUSSIAN_UNIT;
    // A Gaussian's weight is dropped below 2^-FARTHEST. Coordinates stop where their powers would overflow.
    constexpr float FARTHEST = is_single<Real>() ? 100 : 900, EPSILON = roundoff<Real>() * (NORM == GENERAL ? 2.5f : 1);
    constexpr Real LARGEST = NORM == GENERAL ? 1e6 : 1e15;
    enum { LOW, HIGH, CENTRE, SCALE };

    __shared__ __align__(16) Real staged_points[WARPS][LEAF][WIDTH];
    __shared__ double frames[WARPS][4][D];
    const int lane = lane_index(), warp = threadIdx.x / 32;
    auto& staged = staged_points[warp];
    auto& frame = frames[warp];
    const i64 first_slot = a.queries.first + (blockIdx.x * (i64)WARPS + warp) * (32 * R);
    if (first_slot >= a.queries.stop) return;
    const auto query = [&](int r) { return a.queries.at(min(first_slot + r * 32 + lane, a.queries.stop - 1)); };
    const auto recentred = [&](double x, int k) { return clamp((Real)((x - frame[CENTRE][k]) * frame[SCALE][k]), -LARGEST, LARGEST); };
    const Real p = a.window.p;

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
            frame[SCALE][k] = UNIT * __ldg(a.window.inverses + k) / a.window.radius;
        }
    }
    __syncwarp();

    // `offset` is a query's distance from the centre, `band` the error of a measure near one, `cut` the folded
    // distance past which the query needs no point.
    Real q[R][D], offset[R], band[R], cut[R], shift[R], narrowing[B];
    i64 excluded[R];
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
    const bool expand = MAY_EXPAND && __all_sync(ALL_LANES, widest < (Real)a.expand_within);
#pragma unroll
    for (int r = 0; r < R; ++r) shift[r] = expand ? shift[r] : 0;
#pragma unroll
    for (int b = 0; b < B; ++b) narrowing[b] = INNER == GAUSSIAN || INNER == 2 ? a.narrowing[b] * a.narrowing[b] : a.narrowing[b];

    Real part[R][B][T] = {}, inside[R] = {}, visited = 0;
    double total[R][B][T] = {};

    const auto add_leaf = [&](auto form, i64 leaf) {
        constexpr int FORM = decltype(form)::value;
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
#pragma unroll
                for (int b = 0; b < B; ++b) {
                    const Real weight = profile<INNER, OUTER>(B == 1 ? measured : measured * narrowing[b], a.window.table);
                    int t = 0;
                    ((part[r][b][t] = fma(times_axes<TERMS / 16>(weight, u), x[D + TERMS % 16], part[r][b][t]), ++t), ...);
                }
            }
        }
    };

    const auto flush = [&] {
#pragma unroll
        for (int r = 0; r < R; ++r)
#pragma unroll
            for (int b = 0; b < B; ++b)
#pragma unroll
                for (int t = 0; t < T; ++t) {
                    total[r][b][t] += part[r][b][t];
                    part[r][b][t] = 0;
                }
    };

    // All the points together, each weighing less than skip_share * total / total_weight, cannot matter.
    const float log_allowance = __log2f((float)(a.points.total_weight / a.skip_share));
    const auto tighten = [&] {
        float farthest = 0;
#pragma unroll
        for (int r = 0; r < R; ++r) {
            float squared = 0;
#pragma unroll
            for (int b = 0; b < B; ++b) {
                // A double's exponent field is its logarithm, rounded down.
                const float log_total = (__double2hiint(total[r][b][0]) >> 10) / 1024.f - 1023 - (float)shift[r];
                squared = fmaxf(squared, fminf(log_allowance - log_total, FARTHEST) / (B == 1 ? 1.f : (float)narrowing[b]));
            }
            cut[r] = lift<NORM>((Real)fast_sqrt(squared), p);
            farthest = fmaxf(farthest, squared);
        }
        return (double)lift<NORM>((Real)fast_sqrt(__uint_as_float(~warp_min_bits(~__float_as_uint(farthest)))), p);
    };

    const auto box_bound = [&](int level, i64 box) {
        double folded = 0;
#pragma unroll
        for (int k = 0; k < D; ++k) {
            const double gap = box_gap(a.boxes.level[level], entries_at(a.points.count, level), D, box, k, frame[LOW][k], frame[HIGH][k]);
            folded = fold<NORM>(folded, gap * frame[SCALE][k], a.window.p);
        }
        return folded;
    };

    // A warp of scattered queries has a large box, so ask each query too. Lane k converts corner coordinate k.
    const auto is_needed = [&](i64 leaf) {
        const int row = min(lane, 2 * D - 1);
        const double stored = __ldg(a.boxes.level[0] + row * entries_at(a.points.count, 0) + leaf);
        const Real corner = recentred(row < D ? stored : -stored, row % D);
        Real folded[R] = {};
#pragma unroll
        for (int k = 0; k < D; ++k) {
            const Real low = __shfl_sync(ALL_LANES, corner, k), high = __shfl_sync(ALL_LANES, corner, D + k);
#pragma unroll
            for (int r = 0; r < R; ++r) folded[r] = fold<NORM>(folded[r], q[r][k] - clamp(q[r][k], low, high), p);
        }
        bool needed = false;
#pragma unroll
        for (int r = 0; r < R; ++r) needed |= folded[r] <= cut[r];
        return __any_sync(ALL_LANES, needed);
    };

    const auto holds_excluded = [&](i64 leaf) {
        bool held = false;
#pragma unroll
        for (int r = 0; r < R; ++r) held |= excluded[r] >> 5 == leaf;
        return __any_sync(ALL_LANES, held);
    };

    Walk walk(a.points.count, a.boxes.depth, a.queries.most_leaves);
    double limit = COMPACT ? 1 : lift<NORM>(sqrt((double)FARTHEST), a.window.p);
    int leaves = 0;
    for (i64 leaf; walk.next(box_bound, limit, leaf);) {
        const i64 j = min(leaf * LEAF + lane, a.points.count - 1);
        double coordinates[D];
#pragma unroll
        for (int k = 0; k < D; ++k) coordinates[k] = __ldg(a.points.x + j * a.points.row_step + k * a.points.axis_step);
        if (a.boxes.depth && !expand && !is_needed(leaf)) continue;
        const bool checked = STEP || (a.queries.exclude && holds_excluded(leaf));
        const bool expanded = expand && !checked;

        Real x[WIDTH] = {}, squares = 0;
#pragma unroll
        for (int k = 0; k < D; ++k) {
            x[k] = recentred(coordinates[k], k);
            squares = fma(x[k], x[k], squares);
            if (expanded) x[k] *= -2;
        }
        if (MAY_EXPAND) x[WIDTH - 1] = squares;
        x[D] = leaf * LEAF + lane > j ? 0 : a.points.weights ? (Real)__ldg(a.points.weights + j) : 1;
#pragma unroll
        for (int c = 1; c < C; ++c) x[D + c] = x[D] * (Real)__ldg(a.points.values + (a.columns[c] - 1) * a.points.count + j);
        visited += x[D];
        __syncwarp();
#pragma unroll
        for (int k = 0; k < WIDTH; ++k) staged[lane][k] = x[k];
        __syncwarp();

        if (checked) add_leaf(Constant<CHECKED>(), leaf);
        else if (MAY_EXPAND && expanded) add_leaf(Constant<EXPANDED>(), leaf);
        else if (!STEP) add_leaf(Constant<PLAIN>(), leaf);
        if (++leaves % 4 == 0) {
            flush();
            if (!COMPACT && a.boxes.depth && (leaves <= 16 || leaves % 32 == 0)) limit = tighten();
        }
    }
    flush();

    visited = warp_sum(visited);
    // Weights below this are lost to underflow, or to the cut at FARTHEST. A moment weighs them more.
    const double floor = blockIdx.y ? 0 : a.points.count * exp2(-(double)FARTHEST) * (MOMENTS ? 4 * FARTHEST * FARTHEST : 1);
#pragma unroll
    for (int r = 0; r < R; ++r) {
        if (first_slot + r * 32 + lane >= a.queries.stop) break;
        if (walk.stopped_short()) a.queries.unfinished[first_slot + r * 32 + lane] = true;
        const double scale = MAY_EXPAND ? halvings(shift[r]) : 1;
#pragma unroll
        for (int b = 0; b < B; ++b) {
            const double sum = total[r][b][0] * scale;
            // The rounding of 128 additions, which does not average out where points are tied.
            double error = sum * (32 * roundoff<Real>());
            const float off = offset[r] * a.narrowing[b];
            // The offsets in a moment are rounded even where the weights are exact.
            if (MOMENTS) error += sum * (2 * EPSILON * off);
            if (COMPACT) {
                error += inside[r] * (double)(band[r] * narrowing[b]) * (INNER == TABLE ? 2 : 0.25f * INNER * OUTER);
                if (!STEP && band[r] > 0.01f) error = infinity();
                if (a.points.weights && is_single<Real>()) error += leaves * (LEAF * 1e-37);
            } else {
                // By Jensen's inequality the pairs' mean measure is at most log2(visited weight / sum).
                const float far = sqrtf(clamp((float)(log2((double)visited) - log2(sum)), 0.f, FARTHEST));
                const float rounding = expand ? (0.8f + D / 50.f) * ((off + far) * (off + far) + off * off) : far * (1.2f * off + (1 + D / 10.f) * far);
                error += sum * (EPSILON * rounding + a.skip_share) + floor;
                // Past a percent the sum is no guide to its own error.
                if (EPSILON * off > 3e-4f || !(band[r] < 1)) error = infinity();
            }
            const i64 m = a.queries.count, i = query(r);
            if (error != 0) atomicAdd(a.error + b * m + i, error);
            int t = 0;
            if (sum != 0) ((atomicAdd(a.sums + (b * T + t) * m + i, total[r][b][t] * scale * axis_units<TERMS / 16>(UNIT)), ++t), ...);
        }
    }
}
