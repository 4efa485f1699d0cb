// Factors and groups. Each of a pair's keys has a cost, and the pair's weight is multiplied by 2^-cost.
#include "window.cuh"

// `of_rows` is (points, count), in the points' order, and `of_queries` (queries, count). `rules` is (count, 2).
// For the first `tabled` keys it gives where a table starts among the costs, and its width; a table has a line for each
// key of a row. For the others it gives the cost of equal keys, and that of different ones.
struct Keys {
    i64 count, tabled;
    const int *of_rows, *of_queries;
    const double *rules, *costs;
    const float* single_costs;

    INLINE double rule(int k, int entry) const { return __ldg(rules + 2 * k + entry); }
    INLINE int line(int k, int row_key) const { return (int)rule(k, 0) + row_key * (int)rule(k, 1); }

    template <class Real>
    INLINE Real listed(int place) const { return is_single<Real>() ? (Real)__ldg(single_costs + place) : (Real)__ldg(costs + place); }

    template <class Real>
    INLINE Real cost(i64 j, i64 query) const {
        Real total = 0;
#pragma unroll 1
        for (int k = 0; k < count; ++k) {
            const int of_row = __ldg(of_rows + j * count + k), of_query = __ldg(of_queries + query * count + k);
            total += k < tabled ? listed<Real>(line(k, of_row) + of_query) : (Real)rule(k, of_row != of_query);
        }
        return total;
    }
};

// A Gaussian's measure is in halvings too, so the cost is one more term of its exponent.
template <int INNER, int OUTER, class Real>
INLINE Real keyed_profile(Real measured, Real cost, const double* table) {
    return INNER == GAUSSIAN ? halvings(measured + cost) : profile<INNER, OUTER>(measured, table) * halvings(cost);
}
