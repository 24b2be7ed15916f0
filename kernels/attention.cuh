// Softmax-weighted sums, taken one tile of keys at a time.
#pragma once

#include "tiles.cuh"

// e^(score - peak). Subtracting first keeps scores near the lowest float finite.
INLINE float weight(float score, float peak) { return ex2_approx((score - peak) * 1.44269504f); }

// While all scores are -inf, their weights are 0 and not NaN.
INLINE float usable(float peak) { return peak == -INF ? 0 : peak; }

// The running result for a warp's ROWS queries. A lane has two of every 16 rows.
template <Math MATH, int ROWS, int CHANNELS>
struct WeightedSums {
  static constexpr bool HALVES = MATH == Math::F16 || MATH == Math::BF16;
  static constexpr int M = ROWS / 16;
  // Channels are taken in groups, which bounds the registers for operands and partial sums.
  static constexpr int GROUP = HALVES && CHANNELS % 64 == 0 ? 64 : CHANNELS % 32 == 0 ? 32 : 16;
  static constexpr int GROUPS = CHANNELS / GROUP;

  Sums<MATH, ROWS, GROUP> groups[GROUPS];
  Vec<float, 2 * M> peaks = splat<2 * M>(-INF), totals = {};

  // Calls `visit` on each element of row `r`, of those that this lane has.
  template <int N, class Visit>
  static METHOD void along_row(float (&values)[M][N][4], int r, Visit visit) {
    UNROLLED for (int x = 0; x < 2 * N; ++x) visit(values[r / 2][x / 2][r % 2 * 2 + x % 2]);
  }

  template <class Visit>
  METHOD void each_sum(int r, Visit visit) {
    UNROLLED for (int g = 0; g < GROUPS; ++g) along_row(groups[g].values, r, visit);
  }

  // Takes in the scores of 8 N keys, whose values start at `key` in their tile.
  template <int N, class Values>
  METHOD void add(float (&scores)[M][N][4], Values values, u32 key) {
    UNROLLED for (int r = 0; r < 2 * M; ++r) {
      float peak = peaks[r];
      along_row(scores, r, [&](float score) { peak = fmaxf(peak, score); });
      peak = combine<4>(peak, [](float a, float b) { return fmaxf(a, b); });
      const float level = usable(peak), decay = weight(peaks[r], level);
      float total = totals[r] * decay;
      along_row(scores, r, [&](float& score) { total += score = weight(score, level); });
      each_sum(r, [&](float& sum) { sum *= decay; });
      peaks[r] = peak, totals[r] = total;
    }
    constexpr int STEPS = 8 * N / Values::STEP;
    u32 weights[STEPS][M][4];
    UNROLLED for (int x = 0; x < STEPS * M * 4; ++x) {
      const int k = x / (4 * M), i = x / 4 % M, r = x % 4;
      if constexpr (HALVES) {
        const float low = scores[i][2 * k + r / 2][r % 2 * 2];
        const float high = scores[i][2 * k + r / 2][r % 2 * 2 + 1];
        weights[k][i][r] = MATH == Math::F16 ? pack_f16(low, high) : pack_bf16(low, high);
      } else {
        weights[k][i][r] = __float_as_uint(scores[i][k][r % 2 * 2 + r / 2]);
      }
    }
    UNROLLED for (int g = 0; g < GROUPS; ++g) {
      UNROLLED for (int k = 0; k < STEPS; ++k) {
        u32 b[GROUP / 8][2];
        values.template load_right<true>(b, g * GROUP, key + k * Values::STEP);
        groups[g].add(weights[k], b);
      }
      groups[g].settle();
      groups[g].finish();
    }
  }

  // Divides by the total weight, over all SLICES warps that shared the keys of these rows, so that
  // their sums add up to the result. `exchange` has a place for each row and slice of the block.
  // The whole block calls it, and is past a barrier afterwards.
  template <int SLICES, bool ZERO_NAN_ROWS>
  METHOD void normalise(float2* exchange, u32 row, u32 slice) {
    auto of_row = [&](int r) { return exchange + (row + 8 * r + lane() / 4) * SLICES; };
    UNROLLED for (int r = 0; r < 2 * M; ++r) {
      totals[r] = combine<4>(totals[r], [](float a, float b) { return a + b; });
      if (SLICES > 1 && lane() % 4 == 0) of_row(r)[slice] = {peaks[r], totals[r]};
    }
    __syncthreads();
    UNROLLED for (int r = 0; r < 2 * M; ++r) {
      float share = 1, total = totals[r];
      if constexpr (SLICES > 1) {
        float peak = -INF;
        UNROLLED for (int s = 0; s < SLICES; ++s) peak = fmaxf(peak, of_row(r)[s].x);
        peak = usable(peak), share = weight(peaks[r], peak), total = 0;
        UNROLLED for (int s = 0; s < SLICES; ++s)
          total += of_row(r)[s].y * weight(of_row(r)[s].x, peak);
      }
      const float scale = ZERO_NAN_ROWS && total == 0 ? 0 : share / total;
      each_sum(r, [&](float& sum) { sum = ZERO_NAN_ROWS && total != total ? 0 : sum * scale; });
    }
  }

  template <class Results>
  METHOD void put(Results results, u32 row, u32 slice) {
    UNROLLED for (int g = 0; g < GROUPS; ++g) results.put(groups[g].values, row, g * GROUP, slice);
  }
};
