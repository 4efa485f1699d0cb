// Norms and kernel profiles.
#include "common.cuh"

enum Norm { GENERAL = 0, MANHATTAN = 1, EUCLIDEAN = 2, CHEBYSHEV = 3 };

// A profile is (1 - r^INNER)^OUTER inside the unit ball, or one of these two values of INNER.
constexpr int GAUSSIAN = 0, TABLE = 3;
constexpr int TABLE_PIECES = 1024;

// r = ||(x - q) / divisors||_p / radius. `inverses` holds 1 / divisors, and serves unless `divide` is set.
struct Window {
    const double *divisors, *inverses, *table;
    double radius, p;
    i64 divide, inner, outer;
};

// A norm folds a vector's coordinates into one number, then takes a root. `lift` undoes the root.
template <int NORM, class Real>
INLINE Real fold(Real folded, Real u, Real p) {
    if (NORM == EUCLIDEAN) return fma(u, u, folded);
    if (NORM == CHEBYSHEV) return greater(folded, fabs(u));
    return folded + (NORM == MANHATTAN ? fabs(u) : pow(fabs(u), p));
}

template <int NORM, class Real>
INLINE Real root(Real folded, Real p) {
    return NORM == EUCLIDEAN ? square_root(folded) : NORM == GENERAL ? pow(folded, 1 / p) : folded;
}

template <int NORM, class Real>
INLINE Real lift(Real distance, Real p) {
    return NORM == EUCLIDEAN ? distance * distance : NORM == GENERAL ? pow(distance, p) : distance;
}

// What a profile is cheapest to compute from: the squared distance if it is smooth at zero, else the distance.
template <int NORM, int INNER, class Real>
INLINE Real measure(Real folded, Real p) {
    if (INNER != GAUSSIAN && INNER != 2) return root<NORM>(folded, p);
    if (NORM == EUCLIDEAN) return folded;
    const Real distance = root<NORM>(folded, p);
    return distance * distance;
}

// A compact profile from its measure. `inner` and `outer` are constants in the fast kernels.
template <class Real>
INLINE Real compact_profile(Real measured, int inner, int outer, const double* table) {
    const Real base = clamped_complement(measured);
    if (inner == TABLE) {
        const Real position = square_root(base) * TABLE_PIECES;
        const int piece = min((int)position, TABLE_PIECES - 1);
        Real value = 0;
        for (int c = 0; c < 4; ++c) value = fma(value, position - piece, (Real)__ldg(table + 4 * piece + c));
        return value;
    }
    Real value = outer ? base : (Real)(measured < 1);
    for (int k = 1; k < outer; ++k) value *= base;
    return value;
}

// The fast kernels scale a Gaussian's coordinates by GAUSSIAN_UNIT / h, which makes its weight 2^-measure.
constexpr double GAUSSIAN_UNIT = 0.8493218002880191;

template <int INNER, int OUTER, class Real>
INLINE Real profile(Real measured, const double* table) {
    return INNER == GAUSSIAN ? halvings(measured) : compact_profile(measured, INNER, OUTER, table);
}

// The fold of (x_j - q) / divisors by the plain float64 formula. Nothing is fused, so that ties and edges fall as
// they do in NumPy. D is the dimension, or 0 if it is only known at run time.
template <int NORM, int D>
INLINE double exact_fold(const Points& points, i64 j, const double* q, const Window& window) {
    const double* x = points.x + j * points.row_step;
    double folded = 0;
#pragma unroll(D ? D : 4)
    for (int k = 0; k < (D ? D : (int)points.dims); ++k) {
        double u = __ldg(x + k * points.axis_step) - __ldg(q + k);
        u = window.divide ? u / __ldg(window.divisors + k) : __dmul_rn(u, __ldg(window.inverses + k));
        folded = NORM == EUCLIDEAN ? __dadd_rn(folded, __dmul_rn(u, u)) : fold<NORM>(folded, u, window.p);
    }
    return folded;
}

// Decides a pair that the fast arithmetic puts within rounding of a window's edge.
template <int NORM>
INLINE bool is_inside(const Points& points, i64 j, const double* q, const Window& window) {
    return j < points.count && root<NORM>(exact_fold<NORM, 0>(points, j, q, window), window.p) < window.radius;
}
