// The scheduler behind cuda_on_host.h.
#include <ucontext.h>

#include <cstdlib>

#include "cuda_on_host.h"

Index threadIdx, blockIdx, blockDim, gridDim;

namespace {
using Entry = int (*)(const void*, unsigned long);
enum State { READY, AT_WARP_BARRIER, AT_BLOCK_BARRIER, FINISHED };
constexpr int MOST_THREADS = 1024, STACK_BYTES = 1 << 17;

struct Fiber {
    void* resume[5];
    State state;
    unsigned posts;
    bool started;
} fibers[MOST_THREADS];

void* scheduler[5];
// Two boards in turn, so that a lane may post again while others still read.
char boards[MOST_THREADS / 32][2][32][32];
Entry entry;
const void* packed;
unsigned long packed_bytes;
const char* const* ranges;
int range_count;
const char* failure;

[[gnu::noinline]] void jump(void** target) { __builtin_longjmp(target, 1); }

[[gnu::noinline]] void pause_fiber(State state) {
    fibers[threadIdx.x].state = state;
    if (!__builtin_setjmp(fibers[threadIdx.x].resume)) jump(scheduler);
}

void fiber_main() {
    while (true) {
        if (!entry(packed, packed_bytes)) failure = "the packed arguments are not the size of the kernel's struct";
        pause_fiber(FINISHED);
    }
}

[[gnu::noinline]] void run_fiber(unsigned thread) {
    threadIdx.x = thread;
    if (__builtin_setjmp(scheduler)) return;
    Fiber& fiber = fibers[thread];
    if (fiber.started) jump(fiber.resume);
    fiber.started = true;
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = {std::malloc(STACK_BYTES), 0, STACK_BYTES};
    makecontext(&context, fiber_main, 0);
    setcontext(&context);
}

// Runs a warp until all its lanes have finished or wait for the block. Returns whether they wait.
bool run_warp(unsigned first) {
    while (!failure) {
        for (unsigned thread = first; thread < first + 32 && !failure; ++thread)
            if (fibers[thread].state != FINISHED) run_fiber(thread);
        const State state = fibers[first].state;
        for (unsigned thread = first; thread < first + 32 && !failure; ++thread)
            if (fibers[thread].state != state) failure = "the lanes of a warp wait at different barriers";
        if (state != AT_WARP_BARRIER) return state == AT_BLOCK_BARRIER;
    }
    return false;
}

void run_block() {
    for (unsigned thread = 0; thread < blockDim.x; ++thread) fibers[thread].state = READY, fibers[thread].posts = 0;
    for (bool waiting = true; waiting && !failure;) {
        waiting = false;
        for (unsigned first = 0; first < blockDim.x; first += 32) waiting |= run_warp(first);
    }
}

float half_to_float(unsigned word, int half) {
    const unsigned bits = word >> 16 * half & 0xffff, exponent = bits >> 10 & 31, fraction = bits & 1023;
    const float size = exponent ? bits_as<float>((exponent + 112) << 23 | fraction << 13) : fraction * 0x1p-24f;
    return bits >> 15 ? -size : size;
}
}  // namespace

void __syncthreads() { pause_fiber(AT_BLOCK_BARRIER); }
void __syncwarp() { pause_fiber(AT_WARP_BARRIER); }

const char (*exchange(const void* value, unsigned long bytes))[32] {
    auto& board = boards[threadIdx.x / 32][fibers[threadIdx.x].posts++ % 2];
    std::memcpy(board[threadIdx.x % 32], value, bytes);
    __syncwarp();
    return board;
}

void check_access(const void* address, unsigned long bytes) {
    const char* start = static_cast<const char*>(address);
    for (int i = 0; i < range_count; ++i)
        if (start >= ranges[2 * i] && start + bytes <= ranges[2 * i + 1] && (unsigned long)start % min(bytes, 16ul) == 0) return;
    failure = "an access is misaligned or outside every array of the launch";
    pause_fiber(FINISHED);
}

// mma.m16n8k16. Like the hardware, it rounds the sum towards zero.
void multiply_add(float (&c)[4], const uint4& a, unsigned b0, unsigned b1) {
    struct Fragments { unsigned a[4], b[2]; } own = {{a.x, a.y, a.z, a.w}, {b0, b1}};
    const auto all = exchange(&own, sizeof own);
    const int lane = threadIdx.x % 32;
    for (int e = 0; e < 4; ++e) {
        double sum = c[e];
        for (int pair = 0; pair < 4; ++pair) {
            const auto row = bits_as<Fragments>(all[lane / 4 * 4 + pair]), column = bits_as<Fragments>(all[(lane % 4 * 2 + e % 2) * 4 + pair]);
            for (int k = 0; k < 4; ++k) sum += (double)half_to_float(row.a[e / 2 + k / 2 * 2], k % 2) * half_to_float(column.b[k / 2], k % 2);
        }
        c[e] = bits_as<double>(bits_as<unsigned long long>(sum) >> 29 << 29);
    }
}

// Returns null, or what went wrong.
extern "C" const char* launch(Entry kernel, const void* arguments, unsigned long bytes, unsigned grid_x, unsigned grid_y,
                              unsigned threads, const char* const* arrays, int array_count) {
    entry = kernel, packed = arguments, packed_bytes = bytes, ranges = arrays, range_count = array_count;
    gridDim = {grid_x, grid_y}, blockDim = {threads, 1};
    failure = grid_x && grid_y && grid_y < 65536 && threads % 32 == 0 && threads <= MOST_THREADS ? nullptr : "an invalid launch shape";
    for (blockIdx.y = 0; blockIdx.y < grid_y && !failure; ++blockIdx.y)
        for (blockIdx.x = 0; blockIdx.x < grid_x && !failure; ++blockIdx.x) run_block();
    // Fibers stopped in mid-kernel cannot be resumed, so start them afresh.
    if (failure)
        for (Fiber& fiber : fibers) fiber.started = false;
    return failure;
}
