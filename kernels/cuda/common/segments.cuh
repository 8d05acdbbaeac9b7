// Indexes several arrays as if their rows were concatenated.
//
// Defines:
//   LENGTHS   a list with the row length of each array
#pragma once
#include "common/numbers.cuh"

// The address of element `index` of the concatenation of row `row` of every array.
template <class T, int Count>
DEVICE T* locate(T* const (&arrays)[Count], int row, int index) {
  constexpr int lengths[Count] = {LENGTHS};  // 0 for the arrays that were not given
  T* found = arrays[0] + row * lengths[0] + index;
  UNROLLED for (int i = 1; i < Count; ++i) {
    index -= lengths[i - 1];
    if (lengths[i] > 0 && index >= 0) found = arrays[i] + row * lengths[i] + index;
  }
  return found;
}
