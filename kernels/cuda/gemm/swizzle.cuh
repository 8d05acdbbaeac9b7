// How a matrix lies in shared memory, so that neither its rows nor its columns meet in a bank.
#pragma once
#include "common/numbers.cuh"

// Panels of at most 128 bytes a row, side by side. The 16-byte chunks of a row are permuted, so
// that one chunk of eight neighbouring rows covers all 32 banks.
template <class T, int Rows, int Columns> struct Swizzled {
  static constexpr int SIZE = sizeof(T), BYTES = Rows * Columns * SIZE, CHUNK = 16 / SIZE;
  static constexpr int WIDTH = Columns * SIZE < 128 ? Columns : 128 / SIZE, ROW_BYTES = WIDTH * SIZE;
  static_assert(Columns % WIDTH == 0 && 128 % ROW_BYTES == 0);

  static DEVICE u32 offset(u32 row, u32 column) {
    const u32 key = row * ROW_BYTES / 8 & (ROW_BYTES - 16);
    return (column / WIDTH * Rows + row) * ROW_BYTES + (column % WIDTH * SIZE ^ key);
  }
};
