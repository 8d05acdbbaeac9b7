// What max pooling needs wherever it runs: in a pass of its own, or fused into another kernel.
#pragma once
#include "common/numbers.cuh"

DEVICE float minus_infinity() { return __uint_as_float(0xFF800000); }

// Updates a running maximum, and returns whether `value` is the new argmax. The first of equals
// stays, and so does the first NaN. Comparing bits takes one instruction where floats would take
// three; adding 0 turns -0 into +0, so that equal values have equal bits.
DEVICE bool update_max(float& best, float value) {
  const u32 before = __float_as_uint(best);
  best = max_nan(best, value + 0.0f);
  return __float_as_uint(best) != before;
}

// The argmax indices of 8 channels, packed into words so that they move in one access.
template <class Index> struct alignas(8 * sizeof(Index)) ArgmaxPack {
  static constexpr int BITS = 8 * sizeof(Index);
  static constexpr int PER_WORD = 32 / BITS;
  u32 words[8 / PER_WORD];

  DEVICE int operator[](int k) const { return Index(words[k / PER_WORD] >> k % PER_WORD * BITS); }

  // The element must be 0 so far.
  DEVICE void set(int k, u32 tap) { words[k / PER_WORD] |= tap << k % PER_WORD * BITS; }
};

template <class Index> DEVICE ArgmaxPack<Index> load_argmax(const Index* from) {
  return *(const ArgmaxPack<Index>*)from;
}

template <class Index> DEVICE void store_argmax(Index* to, const ArgmaxPack<Index>& indices) {
  *(ArgmaxPack<Index>*)to = indices;
}

// The gradient of a 2 x 2 max pooling of H x W planes, as a scatter. `g` is the pack at offset `at`
// of the pooled gradient. It goes to the pixels of its window that were selected, and zeros to the
// others. An odd last row or column gets its zeros from the windows beside it.
template <u32 PaddedChannels, u32 H, u32 W, class T>
DEVICE void store_unpooled(T* dx, u32 at, const Pack& g, const ArgmaxPack<u8>& argmax) {
  const u32 window = at / PaddedChannels;
  const u32 left = window % (W / 2) * 2;
  const u32 top = window / (W / 2) % (H / 2) * 2;
  const u32 plane = window / (W / 2) / (H / 2);
  T* const corner = dx + (((plane * H + top) * W + left) * PaddedChannels + at % PaddedChannels);
  UNROLLED for (int y = 0; y < 2 + H % 2; ++y) {
    UNROLLED for (int x = 0; x < 2 + W % 2; ++x) {
      if ((y == 2 && top + 3 != H) || (x == 2 && left + 3 != W)) continue;
      Pack values;
      FOR_PACK(k) values[k] = y < 2 && x < 2 && argmax[k] == 2 * y + x ? g[k] : 0;
      store_pack(corner + (y * W + x) * PaddedChannels, values);
    }
  }
}
