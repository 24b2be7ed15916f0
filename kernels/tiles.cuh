// The pieces of matrix and attention kernels: operand tiles in shared memory, a warp's sums in
// registers, and the way from there to the epilogue.
#pragma once

#include "rows.cuh"

#define METHOD __device__ __forceinline__
#define UNROLLED _Pragma("unroll")

INLINE u32 lane() { return threadIdx.x % 32; }

// Which axis of an operand runs along memory.
enum class Along { Depth, Rows };

// ROWS x DEPTH elements of an operand. The right operand's rows are the product's columns.
//
// Each line is cut into chunks of 16 bytes. They are swizzled, or else padded to an odd count, so
// that the same chunk of 8 lines falls in 8 different groups of banks. Long lines are stored in
// panels of 128 bytes, one panel after another, which is the layout of TMA and wgmma too.
template <class T, int ROWS, int DEPTH, Along ALONG = Along::Depth>
struct Tile {
  static constexpr bool TRANSPOSED = ALONG == Along::Rows;
  static constexpr int CHUNK = 16 / sizeof(T), STEP = 2 * CHUNK;
  static constexpr int CHUNKS = (TRANSPOSED ? ROWS : DEPTH) / CHUNK;
  static constexpr int SWIZZLE = CHUNKS % 8 == 0 ? 8 : CHUNKS == 4 || CHUNKS == 2 ? CHUNKS : 1;
  static constexpr int PITCH = 16 * (SWIZZLE > 1 ? SWIZZLE : CHUNKS | 1);
  static constexpr int PANEL = (TRANSPOSED ? DEPTH : ROWS) * PITCH;
  static constexpr int BYTES = SWIZZLE == 8 ? CHUNKS / 8 * PANEL : PANEL;
  static_assert(!TRANSPOSED || sizeof(T) > 1, "no instruction transposes bytes");

  u32 start;

  static METHOD Tile at_byte(u32 offset) { return {shared_address(shared_memory()) + offset}; }
  METHOD Tile after(u32 bytes) const { return {start + bytes}; }
  METHOD Tile operator[](int stage) const { return after(stage * BYTES); }

  // Transposed floats are read two chunks wide, from four lines that are neighbours or two apart.
  static METHOD u32 twist(u32 line) {
    constexpr bool BY_WORDS = TRANSPOSED && sizeof(T) == 4;
    if constexpr (BY_WORDS && SWIZZLE == 8) return 2 * (line % 4 ^ line / 4 % 2);
    else if constexpr (BY_WORDS && SWIZZLE == 4) return line & 2;
    else return line / (8 / SWIZZLE) % SWIZZLE;
  }

  METHOD u32 address(u32 row, u32 depth) const {
    const u32 line = TRANSPOSED ? depth : row, place = TRANSPOSED ? row : depth;
    const u32 panel = SWIZZLE == 8 ? place / CHUNK / 8 : 0;
    const u32 chunk = (place / CHUNK - 8 * panel) ^ twist(line);
    return start + panel * PANEL + line * PITCH + chunk * 16 + place % CHUNK * sizeof(T);
  }

  // The swizzle repeats every 8 lines, so a multiple of that costs no arithmetic.
  METHOD Tile skip(int lines) const { return {start + lines * PITCH}; }

  METHOD T* pointer(u32 row, u32 depth) const { return shared_pointer<T>(address(row, depth)); }

  // The fragments of 16 M rows from `row`, over one STEP from `depth`. Both are multiples of 8.
  template <int M>
  METHOD void load_left(u32 (&a)[M][4], u32 row, u32 depth) const {
    const u32 l = lane();
    UNROLLED for (int i = 0; i < M; ++i) {
      if constexpr (!TRANSPOSED) {
        ldmatrix<4>(a[i], of_lane(row + l % 16, depth + l / 16 * CHUNK, 16 * i));
      } else if constexpr (sizeof(T) == 2) {
        ldmatrix<4, true>(a[i], of_lane(row + 16 * i + l / 8 % 2 * 8, l / 16 * 8 + l % 8, depth));
      } else {
        UNROLLED for (int r = 0; r < 4; ++r) {
          const u32 at = of_lane(row + 16 * i + r % 2 * 8 + l / 4, r / 2 * 4 + l % 4, depth);
          a[i][r] = *shared_pointer<u32>(at);
        }
      }
    }
  }

  // The same for 8 N columns. With PAIRED, a lane's two floats are neighbours in depth, as those of
  // an accumulator are, which can then serve as the left operand.
  template <bool PAIRED = false, int N>
  METHOD void load_right(u32 (&b)[N][2], u32 row, u32 depth) const {
    constexpr int AT_ONCE = N % 2 ? 1 : 2;
    const u32 l = lane(), second = l / 16 % AT_ONCE * 8;
    UNROLLED for (int j = 0; j < N; j += AT_ONCE) {
      u32 words[2 * AT_ONCE];
      if constexpr (sizeof(T) == 4 && (TRANSPOSED || PAIRED)) {
        UNROLLED for (int r = 0; r < 2 * AT_ONCE; ++r) {
          const u32 k = PAIRED ? l % 4 * 2 + r % 2 : r % 2 * 4 + l % 4, below = 8 * (j + r / 2);
          words[r] = *shared_pointer<u32>(TRANSPOSED ? of_lane(row + below + l / 4, k, depth)
                                                     : of_lane(row + l / 4, depth + k, below));
        }
      } else if constexpr (TRANSPOSED) {
        ldmatrix<2 * AT_ONCE, true>(words, of_lane(row + 8 * j + second, l % 16, depth));
      } else {
        const u32 at = of_lane(row + second + l % 8, depth + l / 8 % 2 * CHUNK, 8 * j);
        ldmatrix<2 * AT_ONCE>(words, at);
      }
      UNROLLED for (int r = 0; r < 2 * AT_ONCE; ++r) b[j + r / 2][r % 2] = words[r];
    }
  }

  // From a tile's start to a place that differs by lane, and so is worth a register.
  static METHOD u32 offset(u32 row, u32 depth) { return opaque(Tile{0}.address(row, depth)); }

  METHOD u32 of_lane(u32 row, u32 depth, u32 skipped_lines) const {
    return offset(row, depth) + skip(skipped_lines).start;
  }

  // The address of (row, depth), which are multiples of 8.
  METHOD u32 corner(u32 row, u32 depth) const {
    return TRANSPOSED ? skip(depth).address(row, 0) : skip(row).address(0, depth);
  }
};

// How operands are multiplied. Float32 keeps its full accuracy, as three TF32 products.
enum class Math { F16, BF16, TF32, E4M3, E5M2, I8, Float32 };

template <Math MATH> constexpr Mma MMA_FOR = MATH == Math::Float32 ? Mma::TF32 : Mma(MATH);
template <Math MATH> constexpr bool IS_FLOAT8 = MATH == Math::E4M3 || MATH == Math::E5M2;

template <Math> struct SumOf { using Type = float; };
template <> struct SumOf<Math::I8> { using Type = i32; };

// What mma does, by shuffles and multiply-adds, for types that sm_75's tensor cores lack.
template <bool PAIRS, int M, int N>
INLINE void mma_in_software(float (&d)[M][N][4], const u32 (&a)[M][4], const u32 (&b)[N][2]) {
  auto add = [](float& sum, u32 x, u32 y) {
    if constexpr (PAIRS) {
      const float2 xs = unpack_bf16(x), ys = unpack_bf16(y);
      sum = fmaf(xs.y, ys.y, fmaf(xs.x, ys.x, sum));
    } else {
      sum = fmaf(__uint_as_float(x), __uint_as_float(y), sum);
    }
  };
  _Pragma("unroll 1") for (int owner = 0; owner < 4; ++owner) {
    u32 rows[M][4];
    UNROLLED for (int x = 0; x < 4 * M; ++x)
      rows[x / 4][x % 4] = shuffle(a[x / 4][x % 4], lane() / 4 * 4 + owner);
    UNROLLED for (int y = 0; y < 4 * N; ++y) {
      const int j = y / 4, half = y / 2 % 2, odd = y % 2;
      const u32 column = shuffle(b[j][half], (lane() % 4 * 2 + odd) * 4 + owner);
      UNROLLED for (int x = 0; x < 2 * M; ++x)
        add(d[x / 2][j][x % 2 * 2 + odd], rows[x / 2][2 * half + x % 2], column);
    }
  }
}

template <int COUNT, int EACH, class Change>
INLINE void map_words(u32 (&to)[COUNT][EACH], const u32 (&from)[COUNT][EACH], Change change) {
  UNROLLED for (int x = 0; x < COUNT * EACH; ++x)
    to[x / EACH][x % EACH] = change(__uint_as_float(from[x / EACH][x % EACH]));
}

// A warp's ROWS x COLUMNS sums of products, laid out as mma.cuh says.
template <Math MATH, int ROWS, int COLUMNS>
struct Sums {
  static constexpr int M = ROWS / 16, N = COLUMNS / 8, COUNT = 4 * M * N;
  static constexpr bool IN_SOFTWARE = __CUDA_ARCH__ < 800 && MATH != Math::F16 && MATH != Math::I8;
  static constexpr bool SPLIT = MATH == Math::Float32 && !IN_SOFTWARE;
  static constexpr bool SETTLES = SPLIT || IS_FLOAT8<MATH>;

  using Sum = typename SumOf<MATH>::Type;

  Sum values[M][N][4] = {};
  // Tensor cores truncate as they add, so `recent` holds only a short sum, of float8 or of leading
  // parts. Products with trailing parts are kept apart, since an infinite operand makes them NaN.
  float recent[SETTLES ? M : 1][SETTLES ? N : 1][4] = {};
  float trailing[SPLIT ? M : 1][SPLIT ? N : 1][4] = {};

  METHOD Sum& operator[](int x) { return values[x / (4 * N)][x / 4 % N][x % 4]; }

  METHOD void add(const u32 (&a)[M][4], const u32 (&b)[N][2]) {
    u32 other_a[M][4], other_b[N][2];
    if constexpr (IN_SOFTWARE) {
      mma_in_software<MATH == Math::BF16>(values, a, b);
    } else if constexpr (SPLIT) {
      // The leading part is rounded, or the product that is left out would shrink every result.
      // The largest floats are truncated instead, so that they stay finite.
      auto leading = [](float x) {
        const u32 bits = __float_as_uint(x), up = bits + 0x1000, most = bits | 0x7f7fffff;
        return (up < most ? up : most) & 0xffffe000;
      };
      auto rest = [=](float x) { return __float_as_uint(x - __uint_as_float(leading(x))); };
      u32 lead_a[M][4], lead_b[N][2];
      map_words(lead_a, a, leading), map_words(lead_b, b, leading);
      map_words(other_a, a, rest), map_words(other_b, b, rest);
      mma<Mma::TF32>(trailing, other_a, lead_b);
      mma<Mma::TF32>(recent, lead_a, lead_b);
      mma<Mma::TF32>(trailing, lead_a, other_b);
    } else if constexpr (MATH == Math::TF32) {
      auto rounded = [](float x) { return to_tf32(x); };
      map_words(other_a, a, rounded), map_words(other_b, b, rounded);
      mma<Mma::TF32>(values, other_a, other_b);
    } else if constexpr (SETTLES) {
      mma<MMA_FOR<MATH>>(recent, a, b);
      settle();
    } else {
      mma<MMA_FOR<MATH>>(values, a, b);
    }
  }

  // Adds the product over DEPTH, from `depth` on, of rows from `row` and columns from `column`.
  template <int DEPTH, class Left, class Right>
  METHOD void multiply(Left left, u32 row, Right right, u32 column, u32 depth = 0) {
    // Float8 instructions do not depend on each other, so ptxas would start them all, and spill.
    constexpr int AT_ONCE = IS_FLOAT8<MATH> ? 1 : DEPTH / Left::STEP;
#pragma unroll AT_ONCE
    for (int k = 0; k < DEPTH; k += Left::STEP) {
      u32 a[M][4], b[N][2];
      left.load_left(a, row, depth + k);
      right.load_right(b, column, depth + k);
      add(a, b);
    }
    if constexpr (SPLIT) settle();
  }

  // A main loop that runs one instruction behind its loads, so that no barrier or load leaves the
  // tensor cores idle. Each step calls `begin` and then `proceed`, and `catch_up` ends the loop.
  struct Fragments { u32 a[M][4], b[N][2]; } waiting = {}, loaded = {};

  template <class Left, class Right>
  METHOD void begin(Left left, u32 row, Right right, u32 column, u32 depth = 0) {
    left.load_left(loaded.a, row, depth);
    right.load_right(loaded.b, column, depth);
  }

  template <int DEPTH, class Left, class Right>
  METHOD void proceed(Left left, u32 row, Right right, u32 column, u32 depth = 0) {
    UNROLLED for (int k = 0; k < DEPTH; k += Left::STEP) {
      if (k) begin(left, row, right, column, depth + k);
      catch_up();
      waiting = loaded;
    }
  }

  METHOD void catch_up() { add(waiting.a, waiting.b), waiting = {}; }

  // As `multiply`, with the left operand in registers, as STEPS fragments made from an accumulator.
  template <int STEPS, class Right>
  METHOD void multiply(u32 (&a)[STEPS][M][4], Right right, u32 column, u32 depth) {
    UNROLLED for (int k = 0; k < STEPS; ++k) {
      u32 b[N][2];
      right.template load_right<true>(b, column, depth + k * Right::STEP);
      add(a[k], b);
    }
    settle();
  }

  // Moves the recent sums to `values`, with proper rounding.
  METHOD void settle() {
    if constexpr (SETTLES) {
      UNROLLED for (int x = 0; x < COUNT; ++x) {
        float& sum = recent[x / (4 * N)][x / 4 % N][x % 4];
        (*this)[x] += sum, sum = 0;
      }
    }
  }

  // Completes `values`, which are settled.
  METHOD void finish() {
    if constexpr (SPLIT) {
      UNROLLED for (int x = 0; x < COUNT; ++x) {
        float& sum = trailing[x / (4 * N)][x / 4 % N][x % 4];
        (*this)[x] += fabsf((*this)[x]) < INF ? sum : 0, sum = 0;
      }
    }
  }
};

#if __CUDA_ARCH__ >= 900
// The mbarrier that counts the sums which a block gets from its cluster.
struct Inbox {
  u32 barrier, lap = 0;

  // A barrier of the cluster must follow.
  static METHOD Inbox at_byte(u32 offset) {
    const Inbox inbox = {shared_address(shared_memory()) + offset};
    if (threadIdx.x == 0) mbarrier_init(inbox.barrier, 1);
    return inbox;
  }
};
#endif

// Sums in shared memory, from where the epilogue reads them in the order of its own stores. Warps
// that shared the depth each fill one of SLICES.
template <class Sum, int ROWS, int COLUMNS, int SLICES, bool ALONG_ROWS = false>
struct Results {
  static constexpr int LINES = ALONG_ROWS ? COLUMNS : ROWS, LENGTH = ALONG_ROWS ? ROWS : COLUMNS;
  static constexpr int PITCH = LENGTH + (ALONG_ROWS ? 4 : 8), SLICE = LINES * PITCH;
  static constexpr int SIZE = ROWS * COLUMNS;

  Sum* start;

  static METHOD Results at_byte(u32 offset) { return {shared_memory<Sum>() + offset / 4}; }

  static METHOD int offset(int row, int column) {
    return ALONG_ROWS ? column * PITCH + row : row * PITCH + column;
  }

  // Odd rows swap their runs of 4 sums in pairs, so that threads which each read 8 use all banks.
  static METHOD int twisted(int row, int column) {
    return offset(row, ALONG_ROWS ? column : column ^ (row & 1) * 4);
  }

  // Takes 16 rows of an accumulator, from its tile `first` on, as far as there is room.
  template <int N>
  METHOD void put(const Sum (&sums)[N][4], int row, int column, int slice, int first = 0) const {
    Sum* corner = start + slice * SLICE + offset(row, column) + twisted(lane() / 4, lane() % 4 * 2);
    UNROLLED for (int x = 0; x < 2 * N && x < COLUMNS / 4; ++x) {
      const int j = x / 2, half = x % 2;
      Sum* to = corner + offset(8 * half, 8 * j);
      const Vec<Sum, 2> pair = {{sums[first + j][2 * half], sums[first + j][2 * half + 1]}};
      if constexpr (ALONG_ROWS) to[0] = pair[0], to[PITCH] = pair[1];
      else store_vec(to, pair);
    }
  }

  template <int APART = 16, int M, int N>
  METHOD void put(const Sum (&sums)[M][N][4], int row, int column, int slice) const {
    UNROLLED for (int i = 0; i < M; ++i) put(sums[i], row + APART * i, column, slice);
  }

  template <int WIDTH, int COUNT>
  static METHOD Vec<Sum, WIDTH> total(const Sum* first, int stride) {
    Vec<Sum, WIDTH> sum = load_vec<WIDTH>(first);
    UNROLLED for (int other = 1; other < COUNT; ++other) {
      const Vec<Sum, WIDTH> more = load_vec<WIDTH>(first + other * stride);
      UNROLLED for (int e = 0; e < WIDTH; ++e) sum[e] += more[e];
    }
    return sum;
  }

  template <int WIDTH>
  METHOD Vec<Sum, WIDTH> get(int row, int column) const {
    if constexpr (WIDTH < 4) {
      return total<WIDTH, SLICES>(start + twisted(row, column), SLICE);
    } else {
      Vec<Sum, WIDTH> sums;
      UNROLLED for (int first = 0; first < WIDTH; first += 4) {
        const Sum* run = start + (ALONG_ROWS ? offset(row + first, column)
                                             : twisted(row, column + first));
        UNROLLED for (int s = 0; s < SLICES; ++s) {
          const Vec<Sum, 4> more = load_shared(run + s * SLICE);
          UNROLLED for (int e = 0; e < 4; ++e)
            sums[first + e] = s ? sums[first + e] + more[e] : more[e];
        }
      }
      return sums;
    }
  }

  // Calls `visit(i, x, pointer)` for this thread's runs of 4 sums, the i-th of which is at x.
  template <int THREADS, class Visit>
  METHOD void each_place(Visit visit) const {
    UNROLLED for (int i = 0; 4 * i * THREADS < SIZE; ++i)
      if (const u32 x = 4 * (i * THREADS + thread_of<THREADS>()); x < SIZE)
        visit(i, x, start + x / LENGTH * PITCH + x % LENGTH);
  }

  // For a tile that `count` blocks share. Each leaves its sums in `parts`, SIZE apiece. The
  // last to finish gets true, with its own sums replaced by `gather(x)` for x = 0, 4, 8...
  template <int THREADS, class Gather>
  METHOD bool join(Sum* parts, int part, int count, u32* counter, Gather gather) const {
    each_place<THREADS>([&](int, u32 x, Sum* own) {
      store_vec(parts + part * SIZE + x, total<4, SLICES>(own, SLICE));
    });
    if (!is_last_block(counter, count)) return false;
    // All loads come first, since none would move past a store.
    Vec<Sum, 4> sums[SIZE / (4 * THREADS) + 1];
    each_place<THREADS>([&](int i, u32 x, Sum*) { sums[i] = gather(x); });
    each_place<THREADS>([&](int i, u32, Sum* own) {
      UNROLLED for (int s = 0; s < SLICES; ++s)
        store_vec(own + s * SLICE, s ? Vec<Sum, 4>{} : sums[i]);
    });
    __syncthreads();
    return true;
  }

  // Adds the parts in a fixed order, whichever block does it.
  template <int THREADS, int PARTS>
  METHOD bool add_parts(Sum* parts, int part, u32* counter) const {
    auto gather = [&](u32 x) { return total<4, PARTS>(parts + x, SIZE); };
    return join<THREADS>(parts, part, PARTS, counter, gather);
  }

#if __CUDA_ARCH__ >= 900
  // As `put`, for a tile whose depth SLICES blocks of a cluster share. Their ranks lie APART, and
  // each takes ROWS of the tile's rows, with a slice from every one of them. It returns once
  // this block's slices have come.
  template <int APART, int N>
  METHOD void exchange(const Sum (&sums)[1][N][4], u32 row, Inbox& inbox) const {
    static_assert(ROWS % 8 == 0, "a warp's 8 rows go to one block");
    if (threadIdx.x == 0) mbarrier_arrive_expect(inbox.barrier, sizeof(Sum) * SLICES * SIZE);
    const Sum* own = start + cluster_rank() / APART * SLICE + twisted(lane() / 4, lane() % 4 * 2);
    UNROLLED for (int half = 0; half < 2; ++half) {
      const u32 first = row + 8 * half, rank = cluster_rank() % APART + first / ROWS * APART;
      const u32 corner = in_block(rank, shared_address(own + offset(first % ROWS, 0)));
      const u32 landed = in_block(rank, inbox.barrier);
      UNROLLED for (int j = 0; j < N; ++j) {
        const u32 to = corner + sizeof(Sum) * offset(0, 8 * j);
        const Sum* pair = &sums[0][j][2 * half];
        if constexpr (ALONG_ROWS) {
          store_in_cluster(to, landed, pair[0]);
          store_in_cluster(to + sizeof(Sum) * PITCH, landed, pair[1]);
        } else {
          store_in_cluster(to, landed, pair[0], pair[1]);
        }
      }
    }
    mbarrier_wait_for_cluster(inbox.barrier, inbox.lap);
    inbox.lap ^= 1;
  }
#endif
};
