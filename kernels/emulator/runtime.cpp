// The emulator's interpreter for PTX: decoding, launches spread over the cores, and faults.
// The other files are built as one unit with this one.
#include <algorithm>
#include <cstdarg>
#include <cstdio>
#include <new>
#include <utility>

#include "control.cpp"
#include "conversions.cpp"
#include "arithmetic.cpp"
#include "memory.cpp"
#include "mbarriers.cpp"
#include "tma.cpp"
#include "tensor_cores.cpp"
#include "wgmma.cpp"

#define EXPORTED extern "C" [[gnu::visibility("default")]]

// ---- Decoding

// Null for an instruction that the emulator does not know. A form lasts as long as the process.
EXPORTED const Form* emu_decode(const char* text, u32 operands) {
  Opcode whole;
  whole.form.name = strdup(text), whole.form.operands = operands;
  for (const char* word = whole.form.name;; ++word) {
    const char* end = strchrnul(word, '.');
    if (whole.name.empty()) whole.name = {word, end};
    else whole.words.emplace_back(word, end);
    if (!*(word = end)) break;
  }
  for (auto family : {decode_control, decode_conversion, decode_arithmetic,
                      decode_combined_comparison, decode_proxy_fence, decode_bulk_copy,
                      decode_async_store, decode_memory, decode_mbarrier, decode_tensor_cores,
                      decode_wgmma})
    if (Opcode opcode = whole; family(opcode) && opcode.words.empty()) return new Form(opcode.form);
  return nullptr;
}

// ---- Faults

struct Fault {};

static bool is_first_fault(Launch& launch) {
  return !__atomic_exchange_n(&launch.faulted, 1, __ATOMIC_RELAXED);
}

void fault(Thread thread, const char* format, ...) {
  const Warp& warp = thread.warp;
  Launch& launch = *warp.block->launch;
  if (is_first_fault(launch)) {
    const int used = sprintf(launch.fault, "block %u, thread %u: ", warp.block->index + warp.rank,
                             warp.first_thread + thread.lane % 32);
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(launch.fault + used, sizeof launch.fault - used, format, arguments);
    va_end(arguments);
    launch.fault_at = warp.at + 1;
  }
  throw Fault();
}

static void fail(Launch& launch, const char* message) {
  if (is_first_fault(launch)) strcpy(launch.fault, message);
}

// ---- Blocks

static void prepare_warps(Block& block) {
  const Launch& launch = *block.launch;
  const u32 each = (launch.threads + 31) / 32;
  block.warp_count = each * launch.cluster;
  block.shared_bytes = launch.static_shared_bytes + launch.shared_bytes;
  memset(block.recent_regions, 0, sizeof block.recent_regions);
  memset(block.recent_pages, 0, sizeof block.recent_pages);
  // Two rows more: for the alignment, and as the last register may be read as a wide one.
  const u64 words = u64(block.warp_count) * launch.register_words + 64;
  if (block.register_file.size() < words) block.register_file.resize(words);
  block.local_memory.resize(u64(block.warp_count) * 32 * launch.local_bytes);
  u32* registers = reinterpret_cast<u32*>((u64(block.register_file.data()) + 127) & ~127ull);
  for (u32 index = 0; index < block.warp_count; ++index) {
    Warp& warp = block.warps[index];
    warp.block = &block, warp.index = index, warp.rank = index / each;
    warp.first_thread = index % each * 32;
    warp.present = FULL_WARP >> (32 - std::min(32u, launch.threads - warp.first_thread));
    warp.registers = registers + u64(index) * launch.register_words;
    warp.local = block.local_memory.data() + u64(index) * 32 * launch.local_bytes;
    for (u32 i = 0; i < launch.constant_count; ++i) {
      const Constant& constant = launch.constants[i];
      std::fill_n(warp.row(constant.row), 32, constant.low);
      std::fill_n(warp.row(constant.row) + 32, 32, constant.high);
    }
  }
}

static void start_warp(Warp& warp) {
  const Launch& launch = *warp.block->launch;
  warp.alive = warp.active = warp.present, warp.pc = warp.at = 0;
  warp.paths.clear();
  warp.awaited = nullptr, warp.cluster_generation = 0;
  warp.allowed_registers = warp.block->initial_registers();
  warp.early = launch.is_dependent() ? FULL_WARP : 0;
  memset(warp.local, POISON, 32 * launch.local_bytes);

  warp.clock = 1, warp.has_fenced = false;
  std::fill_n(warp.known.of, AGENTS, 1), warp.known.of[IN_FLIGHT] = 0;
  std::fill_n(warp.proxy_fences, 32, 0);
  warp.unfenced.clear();
  if (std::exchange(warp.has_copied, false))
    FOR_EACH_LANE(lane)
      warp.async_loads[lane].copies.clear(), warp.bulk_stores[lane].copies.clear();

  warp.open_group = 0, warp.wgmma_fenced = false;
  warp.held.clear(), warp.free_held.clear(), warp.holders.clear();
}

static void check_ending(Block& block) {
  u32 registers = 0;
  for (Warp* warp = block.warps; warp < block.warps + block.warp_count; ++warp) {
    registers += warp->allowed_registers;
    if (warp->has_copied)
      FOR_EACH_LANE(lane)
        if (!warp->bulk_stores[lane].copies.empty())
          fault({*warp, lane}, "ends while a TMA store is still reading its shared memory");
  }
  if (registers > block.warp_count * block.initial_registers())
    fault({block.warps[0], 0}, "deadlock: setmaxnreg claims more registers than were released, "
          "of %u for each thread", block.initial_registers());
}

static void run_block(Block& block, u32 index) {
  block.index = index;
  for (u32 rank = 0, start = 0; rank < block.launch->cluster; ++rank, start += WINDOW_BYTES) {
    memset(block.shared + start, POISON, block.shared_bytes);
    for (u32 byte = 0; byte < block.shared_bytes; byte += SHARED_PAGE_BYTES)
      block.shadow[(start + byte) / SHARED_PAGE_BYTES].cells.clear();
    for (Barrier& barrier : block.barriers[rank]) barrier.arrived_warps = 0;
  }
  block.cluster_barrier.arrived_warps = block.cluster_barrier.generation = 0;
  block.mbarrier_count = 0, block.proxy_fenced = {};
  block.acquired.clear(), block.acquired_maps.clear();
  for (u32 warp = 0; warp < block.warp_count; ++warp) start_warp(block.warps[warp]);
  run_warps(block);
  check_ending(block);
}

static void* run_blocks(void* argument) {
  Block& block = *static_cast<Block*>(argument);
  Launch& launch = *block.launch;
  // A GPU keeps subnormal numbers, whatever a library has set this thread to do.
  constexpr u32 PLAIN_ARITHMETIC = 0x1f80;
  const u32 usual = _mm_getcsr(), clusters = launch.blocks / launch.cluster;
  _mm_setcsr(PLAIN_ARITHMETIC);
  try {
    prepare_warps(block);
    // Neighbours in the grid share cache lines, so a core takes a run of them.
    u32 run = clusters / (16 * launch.cores) + 1, first;
    while ((first = __atomic_fetch_add(&launch.next_block, run, __ATOMIC_RELAXED)) < clusters)
      for (u32 i = first; i < std::min(first + run, clusters); ++i) {
        if (__atomic_load_n(&launch.faulted, __ATOMIC_RELAXED)) break;
        run_block(block, (clusters - 1 - i) * launch.cluster);  // Backwards: no order is promised.
      }
  } catch (const Fault&) {
  } catch (const std::bad_alloc&) {
    fail(launch, "the host has no memory left for emulating it");
  }
  _mm_setcsr(usual);
  return nullptr;
}

// ---- Launches

// Callers take turns.
EXPORTED void emu_launch(Launch* launch) {
  static std::vector<Block*> blocks;
  GlobalShadow global;
  const u32 cores = std::min(launch->cores, launch->blocks / launch->cluster);
  while (blocks.size() < cores) {
    Block* block = new (std::nothrow) Block();
    if (!block) return fail(*launch, "the host has no memory left for emulating it");
    blocks.push_back(block);
  }
  std::vector<pthread_t> helpers;
  for (u32 core = 0; core < cores; ++core) {
    blocks[core]->launch = launch, blocks[core]->global = &global;
    blocks[core]->counters.clear();
    if (pthread_t helper; core && !pthread_create(&helper, nullptr, run_blocks, blocks[core]))
      helpers.push_back(helper);
  }
  run_blocks(blocks[0]);
  for (pthread_t helper : helpers) pthread_join(helper, nullptr);

  for (u32 core = 0; core < cores; ++core)
    for (const u32* counter : blocks[core]->counters)
      if (*counter) fail(*launch, "a ticket counter is not back at zero for the next launch");
  if (launch->is_dependent() && !launch->waited)
    fail(*launch, "no thread of this dependent launch ran griddepcontrol.wait, so later kernels "
                  "could overtake earlier ones");
}

#include "counters.cpp"
