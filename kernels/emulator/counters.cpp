// Counts what one cluster of a launch does. docs/time-model.md defines the counters.
//
// It runs a copy of the code in which every instruction is wrapped, so other launches pay nothing.
// A time here is the length of the longest chain of trips that leads to something, in half trips.
#include <map>
#include <unordered_map>

// ---- What Python gets. counting.py mirrors these.

struct Phase {
  double products, group_products, instructions, special, wavefronts, l2_bytes, moved_bytes;
  double tensor_instructions, conflicts;
  double trips, barriers;  // Of the warp that has the most.
};

struct Counts {
  Phase loop, rest;
  double loaded_bytes, early_bytes, requests, sectors, used_bytes;
  double early_trips, tiles;
};

namespace counting {

constexpr u32 TRIP = 2, TMA_TRIP = 3, CLUSTER_TRIP = 1;
constexpr u32 START = 1 << 24;  // When the kernel before has ended.
constexpr u32 SECTOR = 32, LINE = 128, PREFETCHED = 64, L1_SECTORS = 2048;
constexpr u32 LONGEST_PREDICATED = 24;  // ptxas schedules across a branch over so few instructions.

// ---- What an instruction is

enum Kind { COMPUTE, MOVE, DIVIDE, LOAD, STORE, UPDATE, FENCE, LOAD_MATRIX, STORE_MATRIX, MMA, WGMMA,
            COPY, COMMIT, WAIT_FOR_COPIES, BULK_LOAD, BULK_STORE, PREFETCH, BULK_PREFETCH,
            PREFETCH_MAP, PROXY_FENCE, BRANCH, BARRIER, CLUSTER_BARRIER, MBARRIER_ARRIVE,
            MBARRIER_WAIT, ASYNC_STORE, GRID_WAIT, OTHER };

struct Meaning {
  Kind kind;
  u32 results;  // They come first among its operands.
  u32 cost;     // Roughly, in machine instructions.
  bool is_special, is_shared, skips_l1;
};

static Meaning meaning_of(const Form& form) {
  const std::string_view name = form.name, head = name.substr(0, name.find('.'));
  auto has = [&](const char* word) { return name.find(word) != name.npos; };
  auto is = [&](auto... heads) { return ((head == heads) || ...); };
  auto kind = [&](Kind kind, u32 results = 0, u32 cost = 1) {
    const bool is_special = is("ex2", "lg2", "rcp", "rsqrt", "sqrt", "sin", "cos", "tanh", "div", "rem");
    return Meaning{kind, results, cost, is_special, has(".shared"),
                   has(".cg") || has(".cv") || has(".volatile")};
  };
  if (form.run == atomic<SHARED> || form.run == atomic<GENERIC>) return kind(UPDATE, form.count);
  if (is("ld")) return has(".param") || has(".const") ? kind(OTHER, 0, 0) : kind(LOAD, form.count);
  if (form.run == store_async) return kind(ASYNC_STORE);
  if (is("st")) return has(".param") ? kind(OTHER, 0, 0) : kind(STORE);
  if (is("mov", "cvta")) return kind(MOVE, has(".unpack") ? form.operands - 1 : 1, 0);
  if (is("ldmatrix")) return kind(LOAD_MATRIX, form.count);
  if (is("stmatrix")) return kind(STORE_MATRIX);
  if (is("mma")) return kind(MMA, 2 * form.mode);
  if (form.run == issue_product) return kind(WGMMA);
  if (form.run == copy_async) return kind(COPY);
  if (form.run == commit_copies) return kind(form.mode == LOADS ? COMMIT : OTHER);
  if (form.run == wait_for_copies) return kind(form.mode == LOADS ? WAIT_FOR_COPIES : OTHER);
  if (form.run == load_tensor || form.run == load_bytes) return kind(BULK_LOAD);
  if (form.run == store_tensor || form.run == store_bytes) return kind(BULK_STORE);
  if (is("prefetch")) return kind(has("tensormap") ? PREFETCH_MAP : PREFETCH);
  if (is("cp") && has(".prefetch") && !has(".tensor")) return kind(BULK_PREFETCH);
  if (form.run == fence_async_proxy) return kind(PROXY_FENCE);
  if (form.run == fence && form.mode & BEYOND_BLOCK && !has("mbarrier")) return kind(FENCE);
  if (form.run == branch) return kind(BRANCH);
  if (form.run == block_barrier) return kind(BARRIER);
  if (form.run == cluster_barrier) return kind(CLUSTER_BARRIER);
  if (form.run == arrive_at_mbarrier && form.mode & ARRIVES) return kind(MBARRIER_ARRIVE);
  if (form.run == wait_at_mbarrier) return kind(MBARRIER_WAIT);
  if (form.run == wait_for_earlier_grid) return kind(GRID_WAIT);
  if (!form.operands || is("cp", "mbarrier", "fence", "wgmma", "brx", "bar", "barrier", "setmaxnreg",
                           "nanosleep", "tensormap"))
    return kind(OTHER);
  if (is("div", "rem") && !has(".f")) return kind(DIVIDE, 1, 20);
  return kind(COMPUTE, 1, is("div", "sqrt", "rcp") && !has(".approx") ? 8 : 1);
}

// ---- Warps
//
// A warp's main loop is all that it does between two tensor-core instructions with no store to
// global memory between them. That holds for an unrolled loop too.

struct Timeline {
  u32 now;
  u32 floor, store_floor;  // How early ptxas could issue a load, and one that a store may alias.
  std::vector<u32> ready;  // For each row of registers.
  u32 open_copies;
  std::vector<u32> copies;  // When each committed group has landed.
  const u32* awaited;       // When the barrier that it last waited at opened.
  bool is_looping;
  u32 tiles;
  Phase pending, loop, rest;

  u32& of(u32 operand) { return ready[operand / 32]; }

  void stall_until(u32 time) {
    if (time > std::max(now, START)) pending.trips += double(time - std::max(now, START)) / TRIP;
    now = std::max(now, time);
  }

  void wait_until(u32 time) { stall_until(time), floor = now; }

  void settle(Phase& into) {
    for (u32 i = 0; i < sizeof(Phase) / sizeof(double); ++i)
      reinterpret_cast<double*>(&into)[i] += reinterpret_cast<double*>(&pending)[i];
    pending = {};
  }

  void multiply() {
    settle(is_looping ? loop : rest);
    tiles += !std::exchange(is_looping, true), ++loop.tensor_instructions;
  }
};

struct Counter {
  const Instruction* code;
  std::vector<Meaning> meanings;
  Counts& counts;
  double* prefetched;  // Bytes, for each region.
  bool has_bulk_stores;
  Timeline timelines[MAX_WARPS];
  std::unordered_map<u64, u32> l1[MAX_CLUSTER], tensor_maps[MAX_CLUSTER];  // When each came.
  std::map<std::pair<const void*, u32>, u32> openings;  // By barrier and generation.
};

static Counter* counter;

// ---- Requests

struct Request {
  u64 addresses[32];
  u32 lanes, size;
  Space space;

  Request(Warp& warp, bool is_shared, Operands at, u32 lanes, u32 size) : lanes(lanes), size(size) {
    FOR_EACH_BIT(lane, lanes)
      addresses[lane] = is_shared ? address_of<SHARED>(warp, at, lane)
                                  : address_of<GENERIC>(warp, at, lane);
    space = is_shared ? SHARED : Space(lanes ? addresses[__builtin_ctz(lanes)] >> SPACE_SHIFT : 0);
  }

  // The different pieces of so many bytes at which the addresses of some lanes lie.
  std::vector<u64> pieces(u32 bytes, u32 among = FULL_WARP) const {
    std::vector<u64> found;
    FOR_EACH_BIT(lane, lanes & among) found.push_back(addresses[lane] / bytes);
    std::sort(found.begin(), found.end());
    found.erase(std::unique(found.begin(), found.end()), found.end());
    return found;
  }
};

// Lanes are served in groups that ask for at most 128 bytes. Returns the trips that a load takes.
static u32 count_shared(Warp& warp, Phase& phase, const Request& request) {
  const u32 width = std::max(request.size, 4u), group = LINE / width;
  for (u32 first = 0; first < 32; first += group) {
    u32 in_bank[32] = {}, most = 0;
    for (u64 piece : request.pieces(width, FULL_WARP >> (32 - group) << first))
      most = std::max(most, ++in_bank[piece % group]);
    phase.wavefronts += most, phase.conflicts += most - bool(most);
  }
  u32 remote = 0;
  FOR_EACH_BIT(lane, request.lanes) {
    const u32 rank = u32(request.addresses[lane]) >> RANK_SHIFT;
    remote += rank && rank - 1 != warp.rank;
  }
  phase.moved_bytes += remote * request.size;
  return remote ? CLUSTER_TRIP : 0;
}

static void count_l2(Phase& phase, double bytes, bool is_load, u32 time) {
  phase.l2_bytes += bytes, phase.moved_bytes += bytes;
  if (is_load) counter->counts.loaded_bytes += bytes;
  if (is_load && time < START) counter->counts.early_bytes += bytes;
}

// Returns when the answer comes.
static u32 count_global(Warp& warp, Phase& phase, const Request& request, u32 time, bool is_load,
                        bool skips_l1) {
  Counts& counts = counter->counts;
  const std::vector<u64> sectors = request.pieces(SECTOR);
  counts.requests += bool(request.lanes), counts.sectors += sectors.size();
  counts.used_bytes += request.pieces(request.size).size() * request.size;
  auto& l1 = counter->l1[warp.rank];
  if (l1.size() > L1_SECTORS) l1.clear();
  u32 answered = time, missed = 0;
  for (u64 sector : sectors) {
    if (skips_l1 || !is_load) {
      ++missed, answered = time + TRIP;
      continue;
    }
    const auto [entry, is_new] = l1.try_emplace(sector, time + TRIP);
    missed += is_new, answered = std::max(answered, std::min(entry->second, time + TRIP));
  }
  count_l2(phase, missed * SECTOR, is_load, time);
  return answered;
}

static void count_prefetch(const Launch& launch, u64 address, u32 bytes) {
  for (u32 i = 0; i < launch.region_count; ++i)
    if (address >= launch.regions[i].start && address < launch.regions[i].end)
      counter->prefetched[i] += bytes;
}

// ---- Instructions

struct Step {
  Warp& warp;
  Timeline& line;
  const Form& form;
  const Meaning& meaning;
  Operands op;
  u32 lanes;

  // Each waits for its operands, in order. Returns when the last one is there.
  u32 read(u32 first, u32 end) const {
    u32 time = 0;
    for (u32 i = first; i < end; ++i) time = std::max(time, line.of(op[i]));
    if (meaning.kind != MOVE) line.stall_until(time);  // ptxas drops most moves.
    return time;
  }

  void give(u32 time) const {
    for (u32 i = 0; i < meaning.results; ++i) line.of(op[i]) = time;
  }

  void load() const {
    const u32 at = meaning.results, time = read(at, at + 1);
    const Request request(warp, meaning.is_shared, op + at, lanes, at * form.type.bytes());
    if (request.space == SHARED)
      return give(std::max(time, line.floor) + count_shared(warp, line.pending, request));
    line.pending.wavefronts += request.space == GLOBAL ? request.pieces(LINE).size() : at;
    if (request.space != GLOBAL) return give(time);
    const u32 issued = std::max({time, line.floor, form.mode ? 0 : line.store_floor});
    give(count_global(warp, line.pending, request, issued, true, meaning.skips_l1));
  }

  void store() const {
    read(0, 1), read(2, 2 + form.count);
    const Request request(warp, meaning.is_shared, op, lanes, form.count * form.type.bytes());
    if (request.space == SHARED) return void(count_shared(warp, line.pending, request));
    line.pending.wavefronts += request.space == GLOBAL ? request.pieces(LINE).size() : form.count;
    if (request.space != GLOBAL) return;
    count_global(warp, line.pending, request, line.now, false, true);
    line.store_floor = line.now, line.is_looping = false;
  }

  void update() const {
    read(form.count, form.count + 1), read(form.count + 2, form.operands);
    const Request request(warp, meaning.is_shared, op + form.count, lanes, form.type.bytes());
    if (request.space == SHARED) return give(line.now + count_shared(warp, line.pending, request));
    if (form.mode & RELEASES) line.wait_until(line.now + TRIP);
    give(count_global(warp, line.pending, request, line.store_floor = line.now, false, true));
  }

  void move_matrices() const {
    const u32 at = meaning.results, time = read(at, at + 1);
    if (!at) read(2, form.operands);
    const u32 rows = FULL_WARP >> (32 - 8 * form.count);
    count_shared(warp, line.pending, Request(warp, true, op + at, lanes & rows, 16));
    give(time);
  }

  void multiply() const {
    if (meaning.kind == MMA) give(read(meaning.results, form.operands));
    line.multiply();
    if (meaning.kind == MMA) return void(line.loop.products += 8 * form.mode * 8 * 8 * form.count);
    // The four warps read b once between them, and each its own rows of a.
    line.loop.group_products += 16 * 8 * form.count * 16;
    line.loop.wavefronts += (8.0 * form.count / 4 + 16 * !form.mode) * 32 / LINE;
  }

  // Wherever it is issued, an asynchronous copy feeds the main loop.
  void copy() const {
    read(0, 1), read(2, 3), read(4, form.operands);
    const u32 size = warp.first_value(op[4], lanes), limit = op[form.mode ? 5 : 4];
    const u32 empty = limit & PREDICATE ? warp.lanes_where(limit) : warp.lanes_with(limit, 0);
    count_shared(warp, line.loop, Request(warp, true, op, lanes, size));
    const Request from(warp, false, op + 2, lanes & ~empty, size);
    const u32 landed = count_global(warp, line.loop, from, line.now, true, meaning.skips_l1);
    line.open_copies = std::max(line.open_copies, landed);
  }

  void wait_for_copies() const {
    if (!form.operands) line.copies.push_back(std::exchange(line.open_copies, 0));
    const u32 pending = form.operands ? warp.first_value(op[0], lanes) : 0;
    for (line.wait_until(0); line.copies.size() > pending; line.copies.erase(line.copies.begin()))
      line.wait_until(line.copies.front());
  }

  // When TMA has a tensor map, which it fetches like any other data.
  u32 fetch_map(Operands at, u32 lane) const {
    auto& maps = counter->tensor_maps[warp.rank];
    return maps.try_emplace(address_of<GENERIC>(warp, at, lane), line.now + TRIP).first->second;
  }

  struct Box { u32 shared_bytes, global_bytes, issued; };

  Box box(u32 lane, Operands global_at, u32 size_at, u32 shared) const {
    if (!form.count) return {warp.row(op[size_at])[lane], warp.row(op[size_at])[lane], line.now};
    int at[7];
    for (u32 i = 0; i < form.count; ++i) at[i] = warp.row(global_at[2 + i])[lane];
    for (u32 i = 0; i < 2 * (form.mode & WINDOWS); ++i)
      at[form.count + i] = warp.row(global_at[4 + form.count + i])[lane];
    const Thread thread = {warp, lane};
    u32 inside = 0;
    const u32 all = BoxWalk{thread, use_map(thread, form, global_at), at, shared,
                            [&](u32, u64, u32 size) { inside += size; }}.run();
    return {all, inside, std::max(line.now, fetch_map(global_at, lane))};
  }

  u32& opening_of_mbarrier(u32 lane, u32 address, u32 phases_ago = 0) const {
    const u32 place = locate_shared({warp, lane}, "has an mbarrier at", address, 8, 8);
    const Mbarrier* barrier = find_mbarrier(*warp.block, place);
    return counter->openings[{barrier, barrier ? barrier->phase - phases_ago : 0}];
  }

  static void delay(u32& opening, u32 time) { opening = std::max(opening, time); }

  void load_in_bulk() const {
    read(0, 1), read(2, 3), read(4, 4 + std::max(form.count, 1u));
    Operands barrier_at = op + 4 + std::max(form.count, 1u);
    FOR_EACH_BIT(lane, lanes) {
      const Box found = box(lane, op + 2, 4, address_of<SHARED>(warp, op, lane));
      const u32 barrier = address_of<SHARED>(warp, barrier_at, lane);
      const u32 receivers = form.mode & MULTICAST
          ? u16(warp.row(barrier_at[2 + 2 * (form.mode & WINDOWS)])[lane]) : 1 << warp.rank;
      count_l2(line.loop, found.global_bytes, true, line.now);
      line.loop.moved_bytes += (__builtin_popcount(receivers) - 1) * found.global_bytes;
      line.loop.wavefronts += __builtin_popcount(receivers) * double(found.shared_bytes) / LINE;
      FOR_EACH_BIT(rank, receivers)
        delay(opening_of_mbarrier(lane, form.mode & MULTICAST ? address_in(rank, barrier) : barrier),
              found.issued + TMA_TRIP);
    }
  }

  void store_in_bulk() const {
    FOR_EACH_BIT(lane, lanes) {
      const Box found = box(lane, op, 4, address_of<SHARED>(warp, op + 2 + form.count, lane));
      count_l2(line.pending, found.global_bytes, false, line.now);
      line.pending.wavefronts += double(found.shared_bytes) / LINE;
    }
    line.is_looping = false;
  }

  void store_in_cluster() const {
    store();
    FOR_EACH_BIT(lane, lanes)
      delay(opening_of_mbarrier(lane, address_of<SHARED>(warp, op + 2 + form.count, lane)),
            line.now + CLUSTER_TRIP);
  }

  void meet(const Barrier& barrier, u32 generation, bool arrives, u32 latency) const {
    u32& opening = counter->openings[{&barrier, generation}];
    if (arrives) delay(opening, line.now + latency);
    if (form.mode & WAITS) line.awaited = &opening, ++line.pending.barriers;
  }

  // All that must be seen before the instruction runs, since it may overwrite its operands.
  void before() const {
    const Block& block = *warp.block;
    switch (meaning.kind) {
      case COMPUTE: case MOVE: case DIVIDE: return give(read(meaning.results, form.operands));
      case LOAD: return load();
      case STORE: return store();
      case ASYNC_STORE: return store_in_cluster();
      case UPDATE: return update();
      case FENCE: return line.wait_until(line.now + TRIP);
      case LOAD_MATRIX: case STORE_MATRIX: return move_matrices();
      case MMA: case WGMMA: return multiply();
      case COPY: return copy();
      case COMMIT: return line.copies.push_back(std::exchange(line.open_copies, 0));
      case WAIT_FOR_COPIES: return wait_for_copies();
      case BULK_LOAD: return load_in_bulk();
      case BULK_STORE: return store_in_bulk();
      case PROXY_FENCE: return void(line.is_looping &= !counter->has_bulk_stores);
      case PREFETCH_MAP: return read(0, 1), void(fetch_map(op, __builtin_ctz(lanes)));
      case PREFETCH:
        for (u64 piece : Request(warp, false, op, lanes, 1).pieces(PREFETCHED))
          count_prefetch(*block.launch, piece * PREFETCHED, PREFETCHED);
        return void(read(0, 1));
      case BULK_PREFETCH:
        FOR_EACH_BIT(lane, lanes)
          count_prefetch(*block.launch, address_of<GLOBAL>(warp, op, lane), warp.row(op[2])[lane]);
        return void(read(0, 1));
      case BARRIER: {
        const Barrier& barrier = block.barriers[warp.rank][warp.row(op[bool(form.count)])[0] % 16];
        return meet(barrier, barrier.generation, true, 0);
      }
      case CLUSTER_BARRIER:
        return meet(block.cluster_barrier, warp.cluster_generation, !(form.mode & WAITS),
                    CLUSTER_TRIP);
      case MBARRIER_ARRIVE:
        FOR_EACH_BIT(lane, lanes) {
          const u32 address = address_of<SHARED>(warp, op + 1, lane), rank = address >> RANK_SHIFT;
          const bool is_remote = rank && rank - 1 != warp.rank;
          delay(opening_of_mbarrier(lane, address), line.now + is_remote * CLUSTER_TRIP);
        }
        return;
      case GRID_WAIT:
        if (line.now < START)  // Its arguments must have come, too.
          counter->counts.early_trips =
              std::max({counter->counts.early_trips, double(line.now) / TRIP, 1.0});
        return line.wait_until(START);
      default: return;
    }
  }
};

static void run_counted(Warp& warp, const Form& wrapper, Operands op, u32 active) {
  const Instruction& instruction = counter->code[warp.at];
  const Meaning& meaning = counter->meanings[warp.at];
  const Form& form = *wrapper.inner;
  Timeline& line = counter->timelines[warp.index];
  if (line.awaited) line.wait_until(*std::exchange(line.awaited, nullptr));
  u32 lanes = instruction.guard ? active & warp.lanes_where(instruction.guard) : active;
  if (instruction.guard) {
    line.stall_until(line.of(instruction.guard));
    line.floor = std::max(line.floor, line.of(instruction.guard));
  }
  if (meaning.kind == BRANCH && op[0] - warp.at - 1 > LONGEST_PREDICATED) line.floor = line.now;
  // Counted kernels read zeros in place of their data.
  if (meaning.kind == DIVIDE) lanes &= ~warp.lanes_with(op[2], 0);

  const Step step = {warp, line, form, meaning, op, lanes};
  if (lanes) step.before(), form.run(warp, form, op, lanes);
  for (const Path& path : warp.paths)
    if (path.pc == warp.at && path.waits_for && path.lanes & lanes) return;  // It will run again.
  if (lanes && meaning.kind == MBARRIER_WAIT) {
    const u32 lane = __builtin_ctz(lanes);
    line.wait_until(step.opening_of_mbarrier(lane, address_of<SHARED>(warp, op + 1, lane), 1));
  }
  Phase& phase = meaning.kind == MMA || meaning.kind == WGMMA ? line.loop : line.pending;
  phase.instructions += meaning.cost, phase.special += meaning.is_special;
}

static void add_warp(Phase& total, const Phase& own) {
  for (u32 i = 0; i < offsetof(Phase, trips) / sizeof(double); ++i)
    reinterpret_cast<double*>(&total)[i] += reinterpret_cast<const double*>(&own)[i];
  total.trips = std::max(total.trips, own.trips);
  total.barriers = std::max(total.barriers, own.barriers);
}

static void count_cluster(Block& block, u32 length, u32 cluster) {
  Launch& launch = *block.launch;
  Counts& counts = counter->counts;
  std::vector<Form> forms(length);
  std::vector<Instruction> code(length);
  u32 start = START;
  for (u32 i = 0; i < length; ++i) {
    const Form& form = *launch.code[i].form;
    forms[i] = form, forms[i].run = run_counted, forms[i].inner = &form;
    code[i] = {&forms[i], launch.code[i].operands, 0};
    const Kind kind = counter->meanings.emplace_back(meaning_of(form)).kind;
    counter->has_bulk_stores |= kind == BULK_STORE;
    if (kind == GRID_WAIT) start = 0;
  }
  launch.code = code.data();
  prepare_warps(block);
  for (u32 i = 0; i < block.warp_count; ++i)
    counter->timelines[i] = {start, start, start, std::vector<u32>(launch.register_words / 32 + 2)};
  run_block(block, cluster * launch.cluster);

  u32 end = START;
  for (Timeline* line = counter->timelines; line < counter->timelines + block.warp_count; ++line) {
    line->settle(line->rest), end = std::max(end, line->now);
    add_warp(counts.loop, line->loop), add_warp(counts.rest, line->rest);
    counts.tiles = std::max<double>(counts.tiles, line->tiles);
  }
  counts.rest.trips = double(end - START) / TRIP - counts.loop.trips;
}

}  // namespace counting

// Runs one cluster of a launch whose code has `length` instructions. Callers take turns.
EXPORTED void emu_count(Launch* launch, u32 length, u32 cluster, Counts* counts, double* prefetched) {
  const Instruction* code = launch->code;
  try {
    static Block* block = new Block();
    GlobalShadow global;
    counting::Counter counter = {code, {}, *counts, prefetched};
    counting::counter = &counter;
    block->launch = launch, block->global = &global, block->counters.clear();
    counting::count_cluster(*block, length, cluster);
  } catch (const Fault&) {
  } catch (const std::bad_alloc&) {
    fail(*launch, "the host has no memory left for emulating it");
  }
  launch->code = code;
}
