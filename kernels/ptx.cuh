// What generated kernels include. Everything here works from sm_75 on.
//
// A kernel is `extern "C" __global__ void NAME(const Args* args)`, with a one-dimensional grid and
// block, and dynamic shared memory only. A `u32` address is an address in shared memory.
#pragma once

#include "types.cuh"
#include "mma.cuh"

// ---- Addresses

// Tells the compiler that a pointer read from the record is global: LDG and STG, not LD and ST.
template <class T>
INLINE T* as_global(T* pointer) {
  __builtin_assume(__isGlobal(pointer));
  return pointer;
}

// The start of the block's shared memory, aligned to 1024 bytes.
template <class T = u8>
INLINE T* shared_memory() {
  extern __shared__ __align__(1024) u8 dynamic_shared[];
  return reinterpret_cast<T*>(dynamic_shared);
}

INLINE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

template <class T>
INLINE T* shared_pointer(u32 address) { return static_cast<T*>(__cvta_shared_to_generic(address)); }

// The same value, but the compiler forgets how it was made. It then keeps it through a loop and adds
// constants to it, where it would otherwise compute each address afresh.
INLINE u32 opaque(u32 value) {
  asm("" : "+r"(value));
  return value;
}

template <class T>
INLINE T* opaque(T* pointer) {
  asm("" : "+l"(pointer));
  return pointer;
}

// Four words in one access, which the compiler would otherwise take apart.
template <class Word>
INLINE Vec<Word, 4> load_shared(const Word* place) {
  Vec<u32, 4> words;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(place)) : "memory");
  return bit_cast<Vec<Word, 4>>(words);
}

// ---- Asynchronous copies from global to shared memory

// Copies BYTES bytes, with both addresses aligned to that. If not `valid`, it writes zeros and
// reads nothing. Before sm_80 the copy is immediate.
template <int BYTES = 16>
INLINE void cp_async(u32 to, const void* from, bool valid = true) {
  static_assert(BYTES == 4 || BYTES == 8 || BYTES == 16, "cp.async moves 4, 8 or 16 bytes");
#if __CUDA_ARCH__ < 800
  Vec<u32, BYTES / 4> words = {};
  if (valid) words = load_vec<BYTES / 4>(static_cast<const u32*>(from));
  store_vec(shared_pointer<u32>(to), words);
#else
#define CP_ASYNC(CACHE)                                                                         \
  asm volatile("{ .reg .pred zeros; setp.ne.b32 zeros, %3, 0;"                                  \
               " cp.async." CACHE ".shared.global [%0], [%1], %2, zeros; }"                     \
               :: "r"(to), "l"(from), "n"(BYTES), "r"(u32(!valid)) : "memory")
  if constexpr (BYTES == 16) CP_ASYNC("cg");  // Only this size can bypass the L1 cache.
  else CP_ASYNC("ca");
#undef CP_ASYNC
#endif
}

// Closes a group of this thread's copies, which may be empty.
INLINE void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but this thread's newest PENDING groups. Other threads then need a barrier.
template <int PENDING>
INLINE void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" :: "n"(PENDING) : "memory");
#endif
}

// ---- Exchange within a warp. Every lane that has not returned takes part.

template <class T>
INLINE T shuffle_xor(T value, int lane_bits) { return __shfl_xor_sync(~0u, value, lane_bits); }

template <class T>
INLINE T shuffle(T value, int from_lane) { return __shfl_sync(~0u, value, from_lane); }

// As __syncthreads, for one of up to 15 teams of THREADS threads.
template <int THREADS>
INLINE void team_sync(u32 team) {
  asm volatile("bar.sync %0, %1;" :: "r"(team + 1), "n"(THREADS) : "memory");
}

// ---- Exchange between blocks

// Adds one to a counter and returns what it held. Writes ordered before this call are visible
// after any later call, so the block that draws the last ticket may read the others' results.
// The counter starts at zero, and that block sets it back to zero.
INLINE u32 take_ticket(u32* counter) {
  u32 ticket;
  asm volatile("atom.acq_rel.gpu.global.add.u32 %0, [%1], 1;"
               : "=r"(ticket) : "l"(counter) : "memory");
  return ticket;
}

// ---- Arithmetic

// 2^x and 1/x to about two units in the last place. Subnormal operands and results become zero.
INLINE float ex2_approx(float x) {
  float y;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

INLINE float rcp_approx(float x) {
  float y;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x));
  return y;
}

// To two units in the last place, over the whole range.
INLINE float divide_approx(float x, float y) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(x) : "f"(y));
  return x;
}

// NaN if either operand is, unlike fmaxf and fminf.
INLINE double max_nan(double a, double b) { return a > b || a != a ? a : b; }
INLINE double min_nan(double a, double b) { return a < b || a != a ? a : b; }

INLINE float max_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a > b || a != a ? a : b;
#endif
}

INLINE float min_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
#else
  return a < b || a != a ? a : b;
#endif
}
