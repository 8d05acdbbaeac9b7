// What max pooling needs wherever it runs: in a pass of its own, or fused into another kernel.
#pragma once
#include "common/divisor.cuh"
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

// Stores the elements of `g` whose argmax is `tap`, and zeros for the others.
template <class T>
DEVICE void store_selected(T* to, const Pack& g, const ArgmaxPack<u8>& argmax, int tap) {
  Pack values;
  FOR_PACK(k) values[k] = argmax[k] == tap ? g[k] : 0;
  store_pack(to, values);
}

// The same for 16-bit types, two elements at a time: each argmax, from 0 to 3, picks the bytes of
// its element's mask from a word in which only byte `tap` is set.
template <Format F>
DEVICE void store_selected(Half<F>* to, const Pack& g, const ArgmaxPack<u8>& argmax, int tap) {
  const auto pair = [&](int i) {
    const u32 selector = argmax.words[i / 2] * 0x11 >> i % 2 * 16;
    return round_pair<F>(g[2 * i], g[2 * i + 1]) & __byte_perm(0xFFu << 8 * tap, 0, selector);
  };
  *(uint4*)to = make_uint4(pair(0), pair(1), pair(2), pair(3));
}

// Pair `i` of the indices, as the low bytes of two fp16 values. Unless `exists`, they match no tap.
DEVICE u32 index_pair(const ArgmaxPack<u8>& argmax, int i, bool exists = true) {
  return __byte_perm(argmax.words[i / 2], exists * 0x40, 0x4140 + i % 2 * 0x202);
}

// Adds each element of the 16-bit pair `g` to `sum`, if its index is `tap`. That takes a third of
// the instructions of comparing them singly. It multiplies by fp16's 1, which bf16 reads as
// 1 / 128, so the caller must multiply the sum by SELECTED_SCALE.
template <class T> DEVICE void add_selected(u32& sum, u32 g, u32 indices, int tap) {
  sum = fma_pairs<T::FORMAT>(equal_pairs(indices, (0x4000 + tap) * 0x10001), g, sum);
}
template <class T> constexpr float SELECTED_SCALE = T::FORMAT == Format::bf16 ? 128 : 1;

// The sizes of a 2 x 2 max pooling's output and input.
struct Unpooling {
  Divisor height, width;
  u32 unpooled_height, unpooled_width, padded_channels;

  // Its gradient, as a scatter. The pack `g` of pooled pixel `window`, whose offset is `at`, goes
  // to the pixels that were selected, and zeros to the others. An odd last row or column belongs to
  // no window, so it gets its zeros from the windows beside it.
  template <class T>
  DEVICE void store(T* dx, u32 window, u32 at, const Pack& g, const ArgmaxPack<u8>& argmax) const {
    const u32 left = window % width * 2;
    const u32 top = window / width % height * 2;
    const u32 row = window / width / height * unpooled_height + top;
    const u32 corner = (row * unpooled_width + left - window) * padded_channels + at;
    const bool extra_row = top + 3 == unpooled_height;
    const bool extra_column = left + 3 == unpooled_width;
    UNROLLED for (int y = 0; y < 3; ++y) {
      UNROLLED for (int x = 0; x < 3; ++x) {
        T* const to = dx + corner + y * (unpooled_width * padded_channels) + x * padded_channels;
        if (y < 2 && x < 2) {
          store_selected(to, g, argmax, 2 * y + x);
        } else if ((y < 2 || extra_row) && (x < 2 || extra_column)) {
          store_pack(to, Pack{});
        }
      }
    }
  }
};
