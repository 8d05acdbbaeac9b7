// Several arrays seen as one, end to end. Defines: LENGTHS, a list with a length for each.
#pragma once
#include "common/numbers.cuh"

// Where element `index` of the whole lies, in row `row` of arrays whose rows have those lengths.
template <class T, int Count> DEVICE T* locate(T* const (&arrays)[Count], int row, int index) {
  constexpr int lengths[Count] = {LENGTHS};
  T* found = arrays[0] + row * lengths[0] + index;
  UNROLLED for (int i = 1; i < Count; ++i) {
    index -= lengths[i - 1];
    if (lengths[i] > 0 && index >= 0) found = arrays[i] + row * lengths[i] + index;
  }
  return found;
}
