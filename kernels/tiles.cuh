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
// that the same chunk of 8 lines falls in 8 different groups of banks.
template <class T, int ROWS, int DEPTH, Along ALONG = Along::Depth>
struct Tile {
  static constexpr bool TRANSPOSED = ALONG == Along::Rows;
  static constexpr int CHUNK = 16 / sizeof(T), STEP = 2 * CHUNK;
  static constexpr int CHUNKS = (TRANSPOSED ? ROWS : DEPTH) / CHUNK;
  static constexpr int SWIZZLE = CHUNKS % 8 == 0 ? 8 : CHUNKS == 4 || CHUNKS == 2 ? CHUNKS : 1;
  static constexpr int PITCH = 16 * (SWIZZLE > 1 ? CHUNKS : CHUNKS | 1);
  static constexpr int BYTES = (TRANSPOSED ? DEPTH : ROWS) * PITCH;

  u32 start;

  static METHOD Tile at_byte(u32 offset) { return {shared_address(shared_memory()) + offset}; }
  METHOD Tile operator[](int stage) const { return {start + stage * BYTES}; }

  METHOD u32 address(u32 row, u32 depth) const {
    const u32 line = TRANSPOSED ? depth : row, place = TRANSPOSED ? row : depth;
    const u32 chunk = place / CHUNK ^ line / (8 / SWIZZLE) % SWIZZLE;
    return start + line * PITCH + chunk * 16 + place % CHUNK * sizeof(T);
  }

  METHOD T* pointer(u32 row, u32 depth) const { return shared_pointer<T>(address(row, depth)); }
  METHOD u32 word(u32 row, u32 depth) const { return *shared_pointer<u32>(address(row, depth)); }

  // The fragments of 16 M rows, over one STEP of depth.
  template <int M>
  METHOD void load_left(u32 (&a)[M][4], u32 row, u32 depth) const {
    const u32 l = lane();
    UNROLLED for (int i = 0; i < M; ++i, row += 16) {
      if constexpr (!TRANSPOSED) {
        ldmatrix<4>(a[i], address(row + l % 16, depth + l / 16 * CHUNK));
      } else if constexpr (sizeof(T) == 2) {
        ldmatrix<4, true>(a[i], address(row + l / 8 % 2 * 8, depth + l / 16 * 8 + l % 8));
      } else {
        UNROLLED for (int r = 0; r < 4; ++r)
          a[i][r] = word(row + r % 2 * 8 + l / 4, depth + r / 2 * 4 + l % 4);
      }
    }
  }

  // The fragments of 8 N columns. With PAIRED, a lane's two floats are neighbours in depth, as
  // those of an accumulator are, which can then serve as the left operand.
  template <bool PAIRED = false, int N>
  METHOD void load_right(u32 (&b)[N][2], u32 row, u32 depth) const {
    constexpr int AT_ONCE = N % 2 ? 1 : 2;
    const u32 l = lane(), second = l / 16 % AT_ONCE * 8;
    UNROLLED for (int j = 0; j < N; j += AT_ONCE, row += 8 * AT_ONCE) {
      u32 words[2 * AT_ONCE];
      if constexpr (sizeof(T) == 4 && (TRANSPOSED || PAIRED)) {
        UNROLLED for (int r = 0; r < 2 * AT_ONCE; ++r)
          words[r] = word(row + r / 2 * 8 + l / 4,
                          depth + (PAIRED ? l % 4 * 2 + r % 2 : r % 2 * 4 + l % 4));
      } else if constexpr (TRANSPOSED) {
        ldmatrix<2 * AT_ONCE, true>(words, address(row + second, depth + l % 16));
      } else {
        ldmatrix<2 * AT_ONCE>(words, address(row + second + l % 8, depth + l / 8 % 2 * CHUNK));
      }
      UNROLLED for (int r = 0; r < 2 * AT_ONCE; ++r) b[j + r / 2][r % 2] = words[r];
    }
  }
};

// How operands are multiplied. Float32 keeps its full accuracy, as three TF32 products.
enum class Math { F16, BF16, TF32, Float32 };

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
  static constexpr bool IN_SOFTWARE = __CUDA_ARCH__ < 800 && MATH != Math::F16;
  static constexpr bool SPLIT = MATH == Math::Float32 && !IN_SOFTWARE;

  float values[M][N][4] = {};
  // Tensor cores truncate as they add, so `recent` holds only a short sum of leading parts. The
  // products with trailing parts are kept apart, since an infinite operand makes them NaN.
  float recent[SPLIT ? M : 1][SPLIT ? N : 1][4] = {}, trailing[SPLIT ? M : 1][SPLIT ? N : 1][4] = {};

  METHOD float& operator[](int x) { return values[x / (4 * N)][x / 4 % N][x % 4]; }

  METHOD void add(const u32 (&a)[M][4], const u32 (&b)[N][2]) {
    u32 other_a[M][4], other_b[N][2];
    if constexpr (IN_SOFTWARE) {
      mma_in_software<MATH == Math::BF16>(values, a, b);
    } else if constexpr (SPLIT) {
      // The leading part is what the hardware reads. Unlike a rounded one, it cannot overflow.
      auto rest = [](float x) {
        return __float_as_uint(x - __uint_as_float(__float_as_uint(x) & 0xffffe000));
      };
      map_words(other_a, a, rest), map_words(other_b, b, rest);
      mma<Mma::TF32>(trailing, other_a, b);
      mma<Mma::TF32>(recent, a, b);
      mma<Mma::TF32>(trailing, a, other_b);
    } else if constexpr (MATH == Math::TF32) {
      auto rounded = [](float x) { return to_tf32(x); };
      map_words(other_a, a, rounded), map_words(other_b, b, rounded);
      mma<Mma::TF32>(values, other_a, other_b);
    } else {
      mma<MATH == Math::F16 ? Mma::F16 : Mma::BF16>(values, a, b);
    }
  }

  // Adds the product over DEPTH, from `depth` on, of rows from `row` and columns from `column`.
  template <int DEPTH, class Left, class Right>
  METHOD void multiply(Left left, u32 row, Right right, u32 column, u32 depth = 0) {
    UNROLLED for (int k = 0; k < DEPTH; k += Left::STEP) {
      u32 a[M][4], b[N][2];
      left.load_left(a, row, depth + k);
      right.load_right(b, column, depth + k);
      add(a, b);
    }
    settle();
  }

  // Moves the recent sums to `values`, with proper rounding.
  METHOD void settle() {
    if constexpr (SPLIT) {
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

// A block's sums at the start of shared memory, from where the epilogue reads them in the order of
// its own stores. Warps that shared the depth each fill one of SLICES.
template <int ROWS, int COLUMNS, int SLICES, bool ALONG_ROWS = false>
struct Results {
  static constexpr int LINES = ALONG_ROWS ? COLUMNS : ROWS, LENGTH = ALONG_ROWS ? ROWS : COLUMNS;
  static constexpr int PITCH = LENGTH + (ALONG_ROWS ? 4 : 8), SLICE = LINES * PITCH;

  static METHOD float* at(u32 row, u32 column) {
    return shared_memory<float>() + (ALONG_ROWS ? column * PITCH + row : row * PITCH + column);
  }

  template <int M, int N>
  static METHOD void put(const float (&sums)[M][N][4], u32 row, u32 column, u32 slice = 0) {
    row += lane() / 4, column += lane() % 4 * 2;
    UNROLLED for (int x = 0; x < 2 * M * N; ++x) {
      const int i = x / (2 * N), j = x / 2 % N, half = x % 2;
      float* to = at(row + 16 * i + 8 * half, column + 8 * j) + slice * SLICE;
      const Vec<float, 2> pair = {{sums[i][j][2 * half], sums[i][j][2 * half + 1]}};
      if constexpr (ALONG_ROWS) to[0] = pair[0], to[PITCH] = pair[1];
      else store_vec(to, pair);
    }
  }

  template <int WIDTH, int COUNT>
  static METHOD Vec<float, WIDTH> total(const float* first, int stride) {
    Vec<float, WIDTH> sum = load_vec<WIDTH>(first);
    UNROLLED for (int other = 1; other < COUNT; ++other) {
      const Vec<float, WIDTH> more = load_vec<WIDTH>(first + other * stride);
      UNROLLED for (int e = 0; e < WIDTH; ++e) sum[e] += more[e];
    }
    return sum;
  }

  template <int WIDTH, int FILLED = SLICES>
  static METHOD Vec<float, WIDTH> get(u32 row, u32 column) {
    return total<WIDTH, FILLED>(at(row, column), SLICE);
  }

  // For a tile whose depth is shared by PARTS blocks. The last to finish gets true, and the whole
  // sums in its first slice. They are added in a fixed order, whichever block that is.
  template <int PARTS, int THREADS>
  static METHOD bool join(float* parts, u32 part, u32* counter) {
    constexpr int SIZE = ROWS * COLUMNS;
    auto place = [](u32 x) { return shared_memory<float>() + x / LENGTH * PITCH + x % LENGTH; };
    UNROLLED for (int first = 0; first < SIZE; first += 4 * THREADS)
      if (const u32 x = first + 4 * threadIdx.x; x < SIZE)
        store_vec(parts + part * SIZE + x, total<4, SLICES>(place(x), SLICE));
    if (!is_last_block(counter, PARTS)) return false;
    // All loads come first: the compiler would not move one past a store.
    constexpr int STEPS = (SIZE + 4 * THREADS - 1) / (4 * THREADS);
    Vec<float, 4> sums[STEPS];
    UNROLLED for (int i = 0; i < STEPS; ++i)
      sums[i] = total<4, PARTS>(parts + 4 * (i * THREADS + threadIdx.x) % SIZE, SIZE);
    UNROLLED for (int i = 0; i < STEPS; ++i)
      if (const u32 x = 4 * (i * THREADS + threadIdx.x); x < SIZE) store_vec(place(x), sums[i]);
    __syncthreads();
    return true;
  }
};
