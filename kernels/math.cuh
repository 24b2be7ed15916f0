// The scalar functions and index helpers of generated kernels. Nothing here traps or overflows.
#pragma once

#include "hopper.cuh"

#define INF __int_as_float(0x7f800000)

// The next kernel's record follows this one's, and weights will have pushed it out of the cache.
template <class Args>
INLINE void prefetch_next_record(const Args* args) {
  const u8* sector = reinterpret_cast<const u8*>(args + 1) + 32 * threadIdx.x;
  const bool is_in_this_page = (u64(sector) ^ u64(args)) < 4096;
  if (blockIdx.x == 0 && threadIdx.x < 6 && is_in_this_page) prefetch_l2(sector);
}

// Sends for the next launch's weights, so that memory is busy while this one computes. A block
// sends for no more than 16 pieces.
INLINE void prefetch_weights(const u8* start, u32 bytes) {
  constexpr bool IN_BULK = __CUDA_ARCH__ >= 900;
  constexpr u32 PIECE = IN_BULK ? 16384 : 64, MOST_BLOCKS = 2048;
  const u32 senders = IN_BULK ? 1 : blockDim.x;
  const u32 round = min(gridDim.x, MOST_BLOCKS) * senders * PIECE;
  if (threadIdx.x >= senders || blockIdx.x >= MOST_BLOCKS) return;
  const u32 end = min(bytes, 16 * round);
#pragma unroll 1
  for (u32 at = (blockIdx.x * senders + threadIdx.x) * PIECE; at < end; at += round) {
#if __CUDA_ARCH__ >= 900
    prefetch_l2(start + at, min(PIECE, end - at));
#else
    prefetch_l2(start + at);
#endif
  }
}

template <class Range, int COUNT>
INLINE void prefetch_weights(const Range (&ranges)[COUNT]) {
  u64 any = 0;  // One test of them all, so that their loads are in flight together.
  for (Range x : ranges) any |= u64(x.start) | u32(x.bytes);
  if (any == 0) return;
  for (Range x : ranges) prefetch_weights(x.start, x.bytes);
}

// ---- Indices

// These tell the compiler that there is no sign, so that it divides by shifting.
template <class T>
INLINE T natural(T x) {
  __builtin_assume(x >= 0);
  return x;
}

template <int THREADS>
INLINE int thread_of() {
  const int thread = threadIdx.x;
  __builtin_assume(u32(thread) < THREADS);
  return thread;
}

// The same, but nothing that is computed from it moves above this point, where it would only take
// registers.
template <int THREADS>
INLINE int thread_from_here() {
  int thread = threadIdx.x;
  asm volatile("" : "+r"(thread));
  __builtin_assume(u32(thread) < THREADS);
  return thread;
}

template <class T> INLINE T at_most(T x, T limit) { return x < limit ? x : limit; }
template <class T> INLINE T floor_div(T x, T y) { return x / y - (x % y < 0); }
template <class T> INLINE T floor_mod(T x, T y) { return x - floor_div(x, y) * y; }

// 0 <= x < limit, in one comparison.
INLINE bool in_range(int x, i64 limit) { return x >= 0 && x < limit; }
INLINE bool in_range(i64 x, i64 limit) { return u64(x) < u64(limit); }

// A position along an axis, counting from the end if negative. A bad one is noted, and gives 0.
INLINE i64 checked_position(i64 position, i64 extent, i64& fault, bool counts = true) {
  const i64 from_start = position + (position < 0 ? extent : 0);
  const bool is_inside = in_range(from_start, extent);
  fault = !is_inside && counts ? position : fault;  // A branch here would hold up later loads.
  return is_inside ? from_start : 0;
}

// What a thread has noted, if anything, goes to the fault word as it ends. The word may be in the
// host's memory, where a store is much quicker than an atomic exchange.
INLINE void report(i64* word, i64 noted) {
  if (noted) asm volatile("st.relaxed.sys.global.b64 [%0], %1;" :: "l"(word), "l"(noted));
}

// ---- Vectors

template <int N, class T>
INLINE Vec<T, N> splat(T x) {
  Vec<T, N> vector;
#pragma unroll
  for (int e = 0; e < N; ++e) vector[e] = x;
  return vector;
}

// Zeros, with no access, unless `valid`.
template <int N, class T>
INLINE Vec<T, N> load_vec(const T* from, bool valid) {
  constexpr int BYTES = sizeof(T) * N;
  if constexpr (BYTES % 4 == 0) {  // Whole words, or the compiler unpacks them to choose.
    Vec<u32, BYTES / 4> words = {};
    if (valid) words = load_vec<BYTES / 4>(reinterpret_cast<const u32*>(from));
    return bit_cast<Vec<T, N>>(words);
  } else {
    return valid ? load_vec<N>(from) : Vec<T, N>{};
  }
}

template <int BYTES> struct WordOf { using Type = uint4; };
template <> struct WordOf<1> { using Type = u8; };
template <> struct WordOf<2> { using Type = u16; };
template <> struct WordOf<4> { using Type = u32; };
template <> struct WordOf<8> { using Type = uint2; };

// A pointer to what no launch writes. Its loads may pass any store, barrier or wait.
template <class T>
struct ReadOnly {
  const T* address;

  template <int N>
  __device__ __forceinline__ Vec<T, N> load() const {
    constexpr int BYTES = sizeof(T) * N, EACH = BYTES < 16 ? BYTES : 16;
    using Word = typename WordOf<EACH>::Type;
    Word words[BYTES / EACH];
#pragma unroll
    for (int i = 0; i < BYTES / EACH; ++i)
      words[i] = __ldg(reinterpret_cast<const Word*>(address) + i);
    Vec<T, N> loaded;
    memcpy(&loaded, words, BYTES);
    return loaded;
  }

  __device__ __forceinline__ T operator*() const { return load<1>()[0]; }
  __device__ __forceinline__ operator const void*() const { return address; }

  template <class Index>
  __device__ __forceinline__ ReadOnly operator+(Index count) const { return {address + count}; }

  template <class Index>
  __device__ __forceinline__ T operator[](Index count) const { return *(*this + count); }
};

template <class T>
INLINE ReadOnly<T> read_only(const T* pointer) { return {as_global(pointer)}; }

template <class T>
INLINE ReadOnly<T> opaque(ReadOnly<T> pointer) { return {opaque(pointer.address)}; }

template <int N, class T>
INLINE Vec<T, N> load_vec(ReadOnly<T> from) { return from.template load<N>(); }

template <int N, class T>
INLINE Vec<T, N> load_vec(ReadOnly<T> from, bool valid) {
  if constexpr (sizeof(T) * N % 4 || sizeof(T) == 4) {
    return valid ? load_vec<N>(from) : Vec<T, N>{};
  } else {
    const ReadOnly<u32> words = {reinterpret_cast<const u32*>(from.address)};
    return bit_cast<Vec<T, N>>(load_vec<sizeof(T) * N / 4>(words, valid));
  }
}

// Code `e` of BITS (4 or 8) bits, less a whole `zero`. Masked where it lies, under an exponent that
// makes its last bit worth one, it needs neither a shift of its own nor a slow conversion.
template <int BITS, int N>
INLINE float code_at(Vec<u8, N> codes, int e, float zero) {
  const int first = e * BITS, place = first % 16;
  const u32 word = codes.words[first / 32] >> (first & 16);
  u32 one = (150 - place) << 23, bits;
  asm("lop3.b32 %0, %1, %2, %3, 0xea;"  // The compiler would take two instructions.
      : "=r"(bits) : "r"(word), "r"(((1 << BITS) - 1) << place), "r"(one));
  return __uint_as_float(bits) - (__uint_as_float(one) + zero);
}

// ---- Floats

// 1 + erf(x), as GELU has it, in half of erff's instructions. The sum needs only an absolute
// error, here 3e-7, so one minimax polynomial for log2(erfc(t)) / t serves every t >= 0.
INLINE float one_plus_erf(float x) {
  const float t = fabsf(x);
  float p = -1.8993524e-05f;
  p = fmaf(p, t, 0.00022995342f), p = fmaf(p, t, -0.00080813165f), p = fmaf(p, t, -0.0018397567f);
  p = fmaf(p, t, 0.0291262f), p = fmaf(p, t, -0.14884546f), p = fmaf(p, t, -0.9183481f);
  const float tail = ex2_approx(fmaf(p, t, -1.6279126f) * t);
  return x < 0 ? tail : 2 - tail;
}

// As to_f16, and notes whether a finite value has become infinite.
INLINE f16 to_f16(float x, bool& overflowed) {
  constexpr u32 TOO_LARGE = 0x477ff000, INFINITE = 0x7f800000;  // 65520 is the first to round up.
  overflowed |= 2 * (__float_as_uint(x) - TOO_LARGE) < 2 * (INFINITE - TOO_LARGE);
  return to_f16(x);
}

// ---- Integers. They wrap, and a zero divisor gives 0.

template <class T> constexpr bool IS_SIGNED = T(-1) < T(0);
template <class T> constexpr int BITS = 8 * sizeof(T);

template <class T> INLINE T integer_add(T a, T b) { return T(u64(a) + u64(b)); }
template <class T> INLINE T integer_sub(T a, T b) { return T(u64(a) - u64(b)); }
template <class T> INLINE T integer_mul(T a, T b) { return T(u64(a) * u64(b)); }
template <class T> INLINE T integer_neg(T a) { return integer_sub(T(0), a); }
template <class T> INLINE T integer_min(T a, T b) { return a < b ? a : b; }
template <class T> INLINE T integer_max(T a, T b) { return a < b ? b : a; }
template <class T> INLINE T integer_abs(T a) { return IS_SIGNED<T> && a <= 0 ? integer_neg(a) : a; }

template <class T>
INLINE T integer_div(T a, T b) {
  return b == 0 ? T(0) : IS_SIGNED<T> && b == T(-1) ? integer_neg(a) : T(a / b);
}

template <class T>
INLINE T integer_rem(T a, T b) { return b == 0 || (IS_SIGNED<T> && b == T(-1)) ? T(0) : T(a % b); }

template <class T>
INLINE T integer_shl(T a, T count) { return u64(count) < BITS<T> ? T(u64(a) << count) : T(0); }

template <class T>
INLINE T integer_shr(T a, T count) {
  return u64(count) < BITS<T> ? T(a >> count) : IS_SIGNED<T> ? T(a >> (BITS<T> - 1)) : T(0);
}

// Truncates to the nearest value that T has. NaN gives 0.
template <class T, class Float>
INLINE T saturate(Float x) {
  constexpr T LEAST = IS_SIGNED<T> ? T(1ull << (BITS<T> - 1)) : T(0), MOST = T(~LEAST);
  return x != x ? T(0) : x <= Float(LEAST) ? LEAST : x >= Float(MOST) ? MOST : T(x);
}
