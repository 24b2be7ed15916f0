// Asynchrony from sm_90 on: dependent launch, mbarriers, TMA and clusters.
#pragma once

#include "ptx.cuh"

// ---- Dependent launch. Before sm_90 these do nothing, and no launch may be dependent.

// Waits until earlier kernels have finished and their writes are visible. Before that, a dependent
// kernel may read its record and its weights, and write nothing. Wait before any early return.
INLINE void wait_for_earlier_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// The next kernel may start once every block has called this or returned.
INLINE void allow_next_grid() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void prefetch_l2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" :: "l"(address));
}

#if __CUDA_ARCH__ >= 900

// The address and the count are multiples of 16.
INLINE void prefetch_l2(const void* address, u32 bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" :: "l"(address), "r"(bytes));
}

// Lets wgmma and TMA see what this thread has written to shared memory: plain stores, and
// cp.async that it has waited for. Call it before the barrier that hands the data over.
INLINE void fence_proxy_async() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// ---- mbarriers: 8 aligned bytes of shared memory each
//
// A phase ends once `arrivals` threads have arrived and all expected bytes have landed.

// One thread initialises, and the others wait at __syncthreads or cluster_sync_mbarriers. CUDA's
// guide also has fence_proxy_async before TMA uses the barrier, and so do our kernels. Triton's and
// CUTLASS's do not, so the emulator does not ask for it.
INLINE void mbarrier_init(u32 barrier, u32 arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;"
               :: "r"(barrier), "r"(arrivals) : "memory");
}

// The condition is a predicate, since a branch next to a wgmma's wait can make ptxas serialise it.
INLINE void mbarrier_arrive(u32 barrier, bool arrives = true) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %1, 0; @p mbarrier.arrive.shared::cta.b64 _, [%0]; }"
               :: "r"(barrier), "r"(u32(arrives)) : "memory");
}

// Arrives, and makes the phase also wait for `bytes` from TMA loads.
INLINE void mbarrier_arrive_expect(u32 barrier, u32 bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;"
               :: "r"(barrier), "r"(bytes) : "memory");
}

// Waits for the end of phase 0, 2, 4... with parity 0, or 1, 3, 5... with parity 1. On a fresh
// barrier, parity 1 passes at once.
INLINE void mbarrier_wait(u32 barrier, u32 parity) {
  // The loop is in PTX so that the compiler sees no divergence, which would serialise wgmma.
  asm volatile("{ .reg .pred done; AGAIN:"
               " mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
               " @!done bra AGAIN; }" :: "r"(barrier), "r"(parity) : "memory");
}

// ---- Clusters: the kernel has `__cluster_dims__(blocks, 1, 1)`, which divides its grid.
//
// A block must not end while another may still reach into it.

INLINE u32 cluster_rank() {
  u32 rank;
  asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

// The lowest rank of this block's run of SHARING.
template <int SHARING>
INLINE u32 first_sharer() { return cluster_rank() / SHARING * SHARING; }

// A bit for each of SHARING blocks, this one among them, whose ranks lie APART.
template <int SHARING, int APART>
INLINE u16 sharers() {
  constexpr u32 BITS = ((1 << SHARING * APART) - 1) / ((1 << APART) - 1);
  return BITS << (first_sharer<SHARING * APART>() + cluster_rank() % APART);
}

// As __syncthreads, for all blocks. It waits until this thread's earlier writes have reached L2.
INLINE void cluster_sync() {
  asm volatile("barrier.cluster.arrive.aligned;" ::: "memory");
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// The same without that wait. It publishes only the mbarriers that have been initialised.
INLINE void cluster_sync_mbarriers() {
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  asm volatile("barrier.cluster.arrive.relaxed.aligned;" ::: "memory");
  asm volatile("barrier.cluster.wait.aligned;" ::: "memory");
}

// As mbarrier_wait, for what threads of other blocks have stored.
INLINE void mbarrier_wait_for_cluster(u32 barrier, u32 parity) {
  asm volatile("{ .reg .pred done; AGAIN:"
               " mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 done, [%0], %1;"
               " @!done bra AGAIN; }" :: "r"(barrier), "r"(parity) : "memory");
}

// Arrives at the barrier that lies at the same place in the block of this rank.
INLINE void mbarrier_arrive_in(u32 rank, u32 barrier, bool arrives = true) {
  asm volatile("{ .reg .b32 remote; .reg .pred p; setp.ne.b32 p, %2, 0;"
               " mapa.shared::cluster.u32 remote, %0, %1;"
               " @p mbarrier.arrive.shared::cluster.b64 _, [remote]; }"
               :: "r"(barrier), "r"(rank), "r"(u32(arrives)) : "memory");
}

// The address of the same place in the shared memory of the block of this rank.
INLINE u32 in_block(u32 rank, u32 address) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

// One word, or two neighbours, to such an address. Their bytes count at an mbarrier of that block.
template <class Word>
INLINE void store_in_cluster(u32 address, u32 barrier, Word word) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %2, [%1];"
               :: "r"(address), "r"(barrier), "r"(bit_cast<u32>(word)) : "memory");
}

template <class Word>
INLINE void store_in_cluster(u32 address, u32 barrier, Word first, Word second) {
  asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32"
               " [%0], {%2, %3}, [%1];" :: "r"(address), "r"(barrier),
               "r"(bit_cast<u32>(first)), "r"(bit_cast<u32>(second)) : "memory");
}

// ---- TMA

// What `Device.encode_tensor_map` gives, in global memory.
struct alignas(64) TensorMap { u8 opaque[128]; };

// The host writes maps, so a thread calls this before its first load through one. That load then
// need not wait for the map itself.
INLINE void acquire_tensor_map(const TensorMap* map) {
  asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;"
               :: "l"(map) : "memory");
  asm volatile("prefetch.tensormap [%0];" :: "l"(map) : "memory");
}

// With SHARING, one read fills the same place in so many blocks whose ranks lie APART, and counts
// at the same barrier of each. The operands are %0 to %8, and then the mask of those blocks.
#define TMA_LOAD(KIND, OPERANDS, ...)                                                           \
  if constexpr (SHARING == 1)                                                                   \
    asm volatile("cp.async.bulk.tensor." KIND ".mbarrier::complete_tx::bytes " OPERANDS ";"     \
                 :: "r"(to), "l"(map), "r"(barrier), __VA_ARGS__ : "memory");                   \
  else                                                                                          \
    asm volatile("cp.async.bulk.tensor." KIND ".mbarrier::complete_tx::bytes"                   \
                 ".multicast::cluster " OPERANDS ", %9;"                                        \
                 :: "r"(to), "l"(map), "r"(barrier), __VA_ARGS__,                               \
                    "h"(sharers<SHARING, APART>()) : "memory");

// One thread loads the box that starts at 2 to 5 coordinates, innermost first. Elements outside
// the tensor are zeros, and count as bytes. The innermost coordinate is a multiple of 16 bytes,
// and `to` of 128 bytes and of 8 times the swizzle.
template <int SHARING = 1, int APART = 1, class... Coordinate>
INLINE void tma_load(u32 to, const TensorMap* map, u32 barrier, Coordinate... coordinates) {
  constexpr int RANK = sizeof...(coordinates);
  static_assert(RANK >= 2 && RANK <= 5, "a tensor map has 2 to 5 axes");
  const int at[5] = {int(coordinates)...};
#define TMA_LOAD_BOX(AXES, COORDINATES)                                                         \
  if constexpr (RANK == AXES) {                                                                 \
    TMA_LOAD(#AXES "d.shared::cluster.global.tile", "[%0], [%1, {" COORDINATES "}], [%2]",      \
             "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]), "n"(0))                \
  }
  TMA_LOAD_BOX(2, "%3, %4")
  TMA_LOAD_BOX(3, "%3, %4, %5")
  TMA_LOAD_BOX(4, "%3, %4, %5, %6")
  TMA_LOAD_BOX(5, "%3, %4, %5, %6, %7")
#undef TMA_LOAD_BOX
}

// Through a map of windows: one tap's channels, for a run of windows that goes on from line to line
// and from image to image. The first window's corner is at (x, y), and the tap is (dx, dy) from it.
template <int SHARING = 1, int APART = 1>
INLINE void tma_load_windows(u32 to, const TensorMap* map, u32 barrier, int channel, int x, int y,
                             int image, u16 dx, u16 dy) {
  TMA_LOAD("4d.shared::cluster.global.im2col", "[%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8}",
           "r"(channel), "r"(x), "r"(y), "r"(image), "h"(dx), "h"(dy))
}
#undef TMA_LOAD

// One thread stores a box, but for its elements outside the tensor, as a group of its own.
template <class... Coordinate>
INLINE void tma_store(const TensorMap* map, u32 from, Coordinate... coordinates) {
  const int at[5] = {int(coordinates)...};
#define TMA_STORE(AXES, COORDINATES)                                                            \
  if constexpr (sizeof...(coordinates) == AXES)                                                 \
    asm volatile("cp.async.bulk.tensor." #AXES "d.global.shared::cta.tile.bulk_group"           \
                 " [%0, {" COORDINATES "}], [%1];" :: "l"(map), "r"(from),                      \
                 "r"(at[0]), "r"(at[1]), "r"(at[2]), "r"(at[3]), "r"(at[4]) : "memory");
  TMA_STORE(2, "%2, %3")
  TMA_STORE(3, "%2, %3, %4")
  TMA_STORE(4, "%2, %3, %4, %5")
  TMA_STORE(5, "%2, %3, %4, %5, %6")
#undef TMA_STORE
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}

// Waits until all but this thread's newest PENDING stores have read their shared memory.
template <int PENDING>
INLINE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" :: "n"(PENDING) : "memory");
}

// The inverse of `ldmatrix<4>`.
INLINE void stmatrix(u32 address, u32 a, u32 b, u32 c, u32 d) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};"
               :: "r"(address), "r"(a), "r"(b), "r"(c), "r"(d) : "memory");
}

#endif
