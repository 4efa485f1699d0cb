// From sums to results, in one launch where array operations would take four.
#include "common.cuh"

struct UnscaledArgs {
    const double *total, *log_scale;
    double log_unit;
    i64 count;
    double* out;
};

// A template, like every kernel here, so that it is compiled only when asked for by name.
template <int>
__global__ __launch_bounds__(256) void unscaled(const UnscaledArgs a) {
    const i64 i = blockIdx.x * (i64)256 + threadIdx.x;
    if (i < a.count) a.out[i] = exp(log(__ldg(a.total + i)) + __ldg(a.log_scale + i) - a.log_unit);
}
