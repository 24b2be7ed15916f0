// mbarriers, and the fences that let asynchronous work see what threads have written.
#include "checks.h"

constexpr u64 MBARRIER_BITS = 0xfff1fff2fff3fff4;  // Shared memory holds only this marker.

inline Mbarrier* find_mbarrier(Block& block, u32 place) {
  Mbarrier* last = block.mbarriers + block.mbarrier_count;
  Mbarrier* found = std::find_if(
      block.mbarriers, last, [&](const Mbarrier& barrier) { return barrier.address == place; });
  return found == last ? nullptr : found;
}

inline u32 agent_of(const Block& block, const Mbarrier& barrier) {
  return FIRST_MBARRIER + (&barrier - block.mbarriers);
}

// What a bulk copy does is over when the current phase is.
inline Access access_by_copy(const Block& block, const Mbarrier& barrier) {
  return {agent_of(block, barrier), 0, 0, 0, barrier.phase + 1};
}

static Mbarrier& use_mbarrier(Thread thread, u32 address, bool by_copy = false) {
  const u32 place = locate_shared(thread, "has an mbarrier at", address, 8, 8);
  Mbarrier* barrier = find_mbarrier(*thread.warp.block, place);
  if (!barrier || !barrier->arrivals)
    fault(thread, "uses the mbarrier at shared address %u before it is initialised",
          place % WINDOW_BYTES);
  const Access access = by_copy ? access_by_copy(*thread.warp.block, *barrier) : access_by(thread);
  const u8* marker = use_shared<READ>(thread, place, 8, access);
  if (*reinterpret_cast<const u64*>(marker) != MBARRIER_BITS)
    fault(thread, "the mbarrier at shared address %u has been overwritten", place % WINDOW_BYTES);
  return *barrier;
}

static void end_phase_if_due(Block& block, Mbarrier& barrier) {
  ++block.progress;
  if (barrier.missing_arrivals || barrier.missing_bytes) return;
  barrier.missing_arrivals = barrier.arrivals;
  barrier.ended = barrier.arrived;
  barrier.ended.of[agent_of(block, barrier)] = ++barrier.phase + 1;
  for (u32 i = 0; i < block.warp_count; ++i) wake(block.warps[i], Path::MBARRIER);
}

static void initialise_mbarrier(Warp& warp, const Form&, Operands op, u32 lanes) {
  Block& block = *warp.block;
  FOR_EACH_BIT(lane, lanes) {
    const Thread thread = {warp, lane};
    const u32 address = address_of<SHARED>(warp, op, lane), arrivals = warp.row(op[2])[lane];
    const u32 place = locate_shared(thread, "has an mbarrier at", address, 8, 8);
    if (!arrivals || arrivals >> 20)
      fault(thread, "an mbarrier counts 1 to 1048575 arrivals, not %u", arrivals);
    Mbarrier* barrier = find_mbarrier(block, place);
    if (barrier && barrier->arrivals)
      fault(thread, "initialises the mbarrier at shared address %u twice", address);
    if (!barrier && block.mbarrier_count == MAX_MBARRIERS)
      fault(thread, "has more than %u mbarriers", MAX_MBARRIERS);
    // One that was invalidated keeps counting, as its phase is its clock.
    const u32 phase = barrier ? (barrier->phase + 1) & ~1 : 0;
    if (!barrier) barrier = block.mbarriers + block.mbarrier_count++;
    *barrier = {place, arrivals, arrivals, 0, phase};
    *reinterpret_cast<u64*>(use_shared<WRITE>(thread, place, 8, access_by(thread))) = MBARRIER_BITS;
  }
}

static void invalidate_mbarrier(Warp& warp, const Form&, Operands op, u32 lanes) {
  FOR_EACH_BIT(lane, lanes) {
    Mbarrier& barrier = use_mbarrier({warp, lane}, address_of<SHARED>(warp, op, lane));
    use_shared<WRITE>({warp, lane}, barrier.address, 8, access_by({warp, lane}));
    barrier.arrivals = 0;
  }
}

enum Arrival { ARRIVES = 1, EXPECTS = 2 };

static void arrive_at_mbarrier(Warp& warp, const Form& form, Operands op, u32 lanes) {
  Operands at = op + (form.mode & ARRIVES);
  FOR_EACH_BIT(lane, lanes) {
    Mbarrier& barrier = use_mbarrier({warp, lane}, address_of<SHARED>(warp, at, lane));
    const u32 amount = at + 2 < op + form.operands ? warp.row(at[2])[lane] : 1;
    if (form.mode & EXPECTS) barrier.missing_bytes += amount;
    if (form.mode & ARRIVES) {
      const u32 arrivals = form.mode & EXPECTS ? 1 : amount;
      if (arrivals > barrier.missing_arrivals)
        fault({warp, lane}, "too many arrivals at the mbarrier at shared address %u",
              barrier.address % WINDOW_BYTES);
      barrier.missing_arrivals -= arrivals;
      warp.fill(op[0], barrier.phase % 2, 1u << lane);  // The state, for a wait with no parity.
      warp.release(barrier.arrived);
    }
    end_phase_if_due(*warp.block, barrier);
  }
}

static void wait_at_mbarrier(Warp& warp, const Form&, Operands op, u32 lanes) {
  while (lanes) {
    const u32 first = __builtin_ctz(lanes), parity = warp.row(op[3])[first];
    const u32 alike =
        lanes & warp.lanes_with(op[1], warp.row(op[1])[first]) & warp.lanes_with(op[3], parity);
    lanes &= ~alike;
    const Thread thread = {warp, alike == 1u << first ? first : WHOLE_WARP};
    const Mbarrier& barrier = use_mbarrier(thread, address_of<SHARED>(warp, op + 1, first));
    if (parity > 1) fault(thread, "waits for an mbarrier with parity %u", parity);
    if (barrier.phase % 2 == parity) {
      divert(warp, alike, warp.at, Path::MBARRIER);
      continue;
    }
    warp.known.join(barrier.ended);
    warp.fill(op[0], true, alike);
  }
}

static bool decode_mbarrier(Opcode& opcode) {
  if (!opcode.is("mbarrier") || !opcode.take("b64") || take_space(opcode) == GLOBAL) return false;
  opcode.skip({"acquire", "release", "cta", "cluster"});
  if (opcode.take("init")) return opcode.runs(initialise_mbarrier, 3);
  if (opcode.take("inval")) return opcode.runs(invalidate_mbarrier, 2);
  if (opcode.choose({"try_wait", "test_wait"}))
    return opcode.take("parity"), opcode.runs(wait_at_mbarrier, 4, 5);
  u32& mode = opcode.form.mode;
  mode = opcode.take("arrive") * ARRIVES + opcode.take("expect_tx") * EXPECTS;
  if (mode == EXPECTS) opcode.take("relaxed");
  return mode && opcode.runs(arrive_at_mbarrier, 3 + (mode == (ARRIVES | EXPECTS)), 4);
}

// Operands: [shared], the words, [mbarrier].
static void store_async(Warp& warp, const Form& form, Operands op, u32 lanes) {
  FOR_EACH_BIT(lane, lanes) {
    const Thread thread = {warp, lane};
    const u32 size = 4 * form.count, to = address_of<SHARED>(warp, op, lane);
    Mbarrier& barrier = use_mbarrier(thread, address_of<SHARED>(warp, op + 2 + form.count, lane), true);
    const u32 place = locate_shared(thread, "writes", to, size, size);
    if (place / WINDOW_BYTES != barrier.address / WINDOW_BYTES)
      fault(thread, "st.async writes to one block, and reports to an mbarrier in another");
    u8* bytes = use_shared<WRITE>(thread, place, size, access_by_copy(*warp.block, barrier));
    for (u32 i = 0; i < form.count; ++i) memcpy(bytes + 4 * i, warp.row(op[2 + i]) + lane, 4);
    barrier.missing_bytes -= size;
    end_phase_if_due(*warp.block, barrier);
  }
}

static bool decode_async_store(Opcode& opcode) {
  if (!opcode.is("st") || !opcode.take("async")) return false;
  opcode.skip({"weak", "shared::cluster"});
  opcode.form.count = 1 << opcode.choose({"v2", "v4"});
  return opcode.take("mbarrier::complete_tx::bytes") && opcode.take("b32") &&
         opcode.runs(store_async, opcode.form.count + 4);
}

// ---- Proxy fences

static void fence_async_proxy(Warp& warp, const Form&, Operands, u32 lanes) {
  ++warp.clock;
  FOR_EACH_BIT(lane, lanes) warp.proxy_fences[lane] = warp.clock;
  warp.block->proxy_fenced.join(warp.known);
}

static void acquire_tensor_map(Warp& warp, const Form&, Operands op, u32 lanes) {
  FOR_EACH_BIT(lane, lanes) {
    const u64 map = address_of<GENERIC>(warp, op, lane);
    for (u64 half : {map, map + 64})  // One access may not cross a page.
      if (!(map >> SPACE_SHIFT)) use_global<READ>({warp, lane}, half, 64, 64);
    warp.block->acquired_maps.push_back(map);
  }
}

static bool decode_proxy_fence(Opcode& opcode) {
  if (!opcode.is("fence")) return false;
  if (opcode.take("mbarrier_init") && opcode.take("release") && opcode.take("cluster"))
    return opcode.form.mode = BEYOND_BLOCK, opcode.runs(fence, 0);
  if (!opcode.take("proxy")) return false;
  if (opcode.take("tensormap::generic"))
    return take_order(opcode) & ACQUIRES && opcode.runs(acquire_tensor_map, 3);
  const bool is_for_global = opcode.choose({"global", "shared::cta", "shared::cluster"}) == 1;
  return opcode.take("async") && opcode.runs(is_for_global ? do_nothing : fence_async_proxy, 0);
}
