// All the inline PTX. The tests' host harness replaces this one file.

// 2^-x. Written in one piece, the negation becomes a modifier of the exponential and costs no instruction.
__device__ __forceinline__ float fast_halvings(float x) {
    float y;
    asm("{ .reg .f32 t; neg.f32 t, %1; ex2.approx.ftz.f32 %0, t; }" : "=f"(y) : "f"(x));
    return y;
}

// 1 - x, clamped to [0, 1], in one instruction.
__device__ __forceinline__ float clamped_complement(float x) {
    float y;
    asm("sub.sat.ftz.f32 %0, 0f3F800000, %1;" : "=f"(y) : "f"(x));
    return y;
}

__device__ __forceinline__ float fast_sqrt(float x) {
    float y;
    asm("sqrt.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
    return y;
}

__device__ __forceinline__ unsigned warp_min_bits(unsigned x) {
#if __CUDA_ARCH__ >= 800
    return __reduce_min_sync(0xffffffffu, x);
#else
    for (int step = 16; step; step /= 2) x = min(x, __shfl_xor_sync(0xffffffffu, x, step));
    return x;
#endif
}

// c (16 x 8, float32) += a (16 x 16, float16) b (16 x 8, float16), in the fragment layout of mma.m16n8k16.
__device__ __forceinline__ void multiply_add(float (&c)[4], const uint4& a, unsigned b0, unsigned b1) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#elif __CUDA_ARCH__ >= 750
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%8}, {%0,%1,%2,%3};\n"
        "mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%6,%7}, {%9}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1));
#endif
}
