// Happens-before, by vector clocks, and the history of each place in memory.
//
// An agent is a warp, a warpgroup on behalf of its wgmma instructions, or an mbarrier on behalf of
// the bulk copies that report to it. An access is ordered before a warp's present if its clock is
// below what the warp knows of its agent. Between blocks, knowledge passes only through atomics.
#pragma once

#include <pthread.h>

#include <unordered_map>

#include "instruction.h"

constexpr u32 MAX_WARPS = 96, MAX_MBARRIERS = 142;

enum Agent : u32 {
  FIRST_WARPGROUP = MAX_WARPS,
  FIRST_MBARRIER = FIRST_WARPGROUP + MAX_WARPS / 4,
  ACQUIRED = FIRST_MBARRIER + MAX_MBARRIERS,  // Counts the block's acquiring atomics.
  IN_FLIGHT,                                  // An asynchronous copy: never known.
  AGENTS
};

struct Clocks {
  u32 of[AGENTS];
  void join(const Clocks& other) {
    for (u32 i = 0; i < AGENTS; ++i) of[i] = of[i] > other.of[i] ? of[i] : other.of[i];
  }
};

constexpr u32 WHOLE_WARP = 32;
struct Access { u64 agent : 9, lane : 6, is_atomic : 1, block : 24, clock : 24; };

// Of reads that are not ordered among themselves, only the first and the latest are kept. Atomics
// are kept among them, as they do not race with each other either.
struct History { Access write, first_read, latest_read; };

// The histories of a page, at the width of the narrowest access to it so far.
struct ShadowPage {
  std::vector<History> cells;
  u32 shift;
  bool is_locked;

  [[gnu::noinline]] void refine(u32 page_bytes, u32 finer) {
    const bool is_new = cells.empty();
    cells.resize(page_bytes >> finer);
    if (!is_new)
      for (u32 i = cells.size(); i--;) cells[i] = cells[i >> (shift - finer)];
    shift = finer;
  }

  template <u32 PAGE_BYTES, class Visit>
  [[gnu::always_inline]] void visit(u64 address, u32 size, Visit visit) {
    const u32 offset = address % PAGE_BYTES, widest = __builtin_ctz(offset | size | 16);
    if (__builtin_expect(cells.empty() || widest < shift, false)) refine(PAGE_BYTES, widest);
    History* cell = cells.data() + (offset >> shift);
    for (History* end = cell + (size >> shift); cell < end; ++cell) visit(*cell);
  }
};

// What a block had done when one of its atomics published it.
struct Release {
  u32 block;
  bool reaches_other_blocks;
  u32 clocks[MAX_WARPS];
};

// The first `count` releases at one address.
struct Acquired {
  const std::vector<Release>* releases;
  u32 count;
};

// Shared by the cores for one launch.
struct GlobalShadow {
  static constexpr u32 PAGE_BYTES = 4096;

  struct Lock {
    pthread_mutex_t& mutex;
    Lock(pthread_mutex_t& mutex) : mutex(mutex) { pthread_mutex_lock(&mutex); }
    ~Lock() { pthread_mutex_unlock(&mutex); }
  };

  pthread_mutex_t pages_mutex = PTHREAD_MUTEX_INITIALIZER;
  std::unordered_map<u64, ShadowPage> pages;
  pthread_mutex_t atomics_mutex = PTHREAD_MUTEX_INITIALIZER;  // Held for each atomic.
  pthread_mutex_t releases_mutex = PTHREAD_MUTEX_INITIALIZER;
  std::unordered_map<u64, std::vector<Release>> releases;
};
