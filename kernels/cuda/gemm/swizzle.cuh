// The XOR-swizzled layout of a matrix in shared memory. It lets both cp.async (along rows) and
// ldmatrix (down columns) run without bank conflicts.
#pragma once
#include "common/numbers.cuh"

// The matrix is cut into panels of at most 128 bytes a row, which are stored one after another.
// Within a panel the 16-byte chunks of each row are permuted, so that the same chunk of 8
// consecutive rows covers all 32 banks.
template <class T, int Rows, int Columns> struct Swizzled {
  static constexpr int ELEMENT_BYTES = sizeof(T);
  static constexpr int BYTES = Rows * Columns * ELEMENT_BYTES;
  static constexpr int CHUNK = 16 / ELEMENT_BYTES;  // elements
  static constexpr int PANEL_WIDTH = Columns * ELEMENT_BYTES < 128 ? Columns : 128 / ELEMENT_BYTES;
  static constexpr int ROW_BYTES = PANEL_WIDTH * ELEMENT_BYTES;
  static_assert(Columns % PANEL_WIDTH == 0 && 128 % ROW_BYTES == 0);

  // In bytes.
  static DEVICE u32 offset(u32 row, u32 column) {
    const u32 mask = row * ROW_BYTES / 8 & (ROW_BYTES - 16);
    const u32 row_start = (column / PANEL_WIDTH * Rows + row) * ROW_BYTES;
    return row_start + (column % PANEL_WIDTH * ELEMENT_BYTES ^ mask);
  }

  // The address in shared memory that is `step` on from `own`. `own` is a thread's `offset` plus
  // the matrix's start, which must be a multiple of ROW_BYTES. `step` is a constant `offset`, whose
  // row and column share no bits with the thread's. So it becomes an XOR and an immediate.
  static DEVICE char* address(u32 own, u32 step) {
    constexpr u32 SWIZZLED_BITS = ROW_BYTES - 16;
    const u32 base = opaque(opaque(own) ^ (step & SWIZZLED_BITS));
    return dynamic_shared() + base + (step & ~SWIZZLED_BITS);
  }
};
