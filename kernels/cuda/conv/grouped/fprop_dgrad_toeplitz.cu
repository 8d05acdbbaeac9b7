// fprop or dgrad of a depthwise convolution on tensor cores, with the fused epilogue and moments.
//
// Layout: as in strips.cuh.
// Threads: as in toeplitz.cuh. An MMA's M is the patch, its K the source's pixel, and its N the
// destination's. A lane's two patches lie side by side, so its results are 4 pixels of one row.
// Defines: only those of the headers.
#include "conv/epilogue.cuh"
#include "conv/grouped/toeplitz.cuh"

using Matrix = Pairs[ROW_PAIRS][2];
using Window = float[WINDOW][8][4];  // rows of unfinished patches, by channel

// A lane's K is both rows of this column of a patch's source, and of the column 2 further on.
DEVICE int source_column() { return threadIdx.x % 2 + threadIdx.x % 4 / 2 * 4; }

DEVICE void load_matrix(Matrix& matrix, const Working* weights, u32 channels) {
  const int n = threadIdx.x % 32 / 4;
  const auto tap = [&](u32 row, u32 column) {
    const u32 number = row * AxisW::SIZE + column;
    const Working* pack = weights + (DGRAD ? TAPS - 1 - number : number) * channels;
    return row < AxisH::SIZE && column < AxisW::SIZE ? *(const uint4*)pack : uint4{};
  };
  UNROLLED for (int i = 0; i < 2 * ROW_PAIRS; ++i) {
    const int row = i / 2 * 2 - n / 2, column = source_column() + i % 2 * 2 - n % 2;
    matrix[i / 2][i % 2] = interleave(tap(row, column), tap(row + 1, column));
  }
}

// As in fprop_dgrad_depthwise.cu, it is free where MMAs follow.
template <bool Alone> DEVICE void slide(Window& window) {
  UNROLLED for (int ahead = 0; ahead < WINDOW; ++ahead) FOR_PACK(k) {
    UNROLLED for (int i = 0; i < 4; ++i) {
      const float next = ahead + 1 < WINDOW ? window[ahead + 1][k][i] : 0;
      window[ahead][k][i] = Alone ? next + 0 : next;
    }
  }
}

// The lane's two patches share the middle one of the three columns that it reads.
DEVICE void convolve(Window& window, const Matrix& matrix, const u32 (&columns)[3], u32 stage) {
  UNROLLED for (int half = 0; half < 2; ++half) {
    Pairs source[3];
    UNROLLED for (int i = 0; i < 3; ++i) {
      source[i] = interleave(SourceRows::pack(columns[i], stage, 2 * half),
                             SourceRows::pack(columns[i], stage, 2 * half + 1));
    }
    FOR_PACK(k) UNROLLED for (int ahead = 0; ahead < WINDOW; ++ahead) {
      if (row_pair(ahead, half) < 0) continue;
      const u32 a[] = {source[0].of[k], source[1].of[k], source[1].of[k], source[2].of[k]};
      const Pairs* b = matrix[row_pair(ahead, half)];
      mma_m16n8k16<Working::FORMAT>(window[ahead][k], a, b[0].of[k], b[1].of[k]);
    }
  }
}

// Hands each lane's finished pixels to the warp that has their strip, so that neighbouring lanes
// store neighbouring packs.
struct Exchange {
  static constexpr int PITCH = 32 + 2;  // of a warp's float4s; it puts the slots in different banks
  const u32 lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  // The strip is bits 2 and 4 of the lane that multiplies; see `columns` below.
  const u32 sender = lane / 4 % 4 + warp % 2 * 4 + lane / 16 * 8 + warp / 2 * 16;
  const u32 writes_at = in_register(SourceRows::BYTES + (warp * PITCH + lane) * 16);
  const u32 reads_at = in_register(SourceRows::BYTES + (lane % SLOTS * PITCH + sender) * 16);

  DEVICE void operator()(const float (&finished)[8][4], Pack (&pixels)[4]) const {
    FOR_PACK(k) {
      const float* own = finished[k];
      ((float4*)(dynamic_shared() + writes_at))[k * SLOTS * PITCH] =
          make_float4(own[0], own[1], own[2], own[3]);
    }
    __syncthreads();
    FOR_PACK(k) {
      const float4 got = ((const float4*)(dynamic_shared() + reads_at))[k * SLOTS * PITCH];
      pixels[0][k] = got.x, pixels[1][k] = got.y, pixels[2][k] = got.z, pixels[3][k] = got.w;
    }
  }
};

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
fprop_dgrad_toeplitz(const Working* __restrict__ source, const Working* __restrict__ weights,
                     const Shape shape, EPILOGUE_PARAMETERS, const Step* batch, float* moments,
                     const Tiling tiling) {
  wait_for_predecessors();
  const Extent& size = shape.destination;
  const int channel = tiling.loaded_channel(size);
  const u32 lane = threadIdx.x % 32;
  Matrix matrix;
  load_matrix(matrix, weights + tiling.loaded_channel(size, threadIdx.x / 32), size.c);
  SourceRows stream(source, shape.source, 0);
  const auto steps_of = [&](const Strip& strip) {
    Steps steps(shape, strip);
    steps.first += steps.reads_only_padding(steps.first);
    return steps;
  };
  const auto start = [&](const Strip& strip) {
    const Steps steps = steps_of(strip);
    steps.start(stream, strip, channel);
    return steps.end_of_source - steps.first;
  };
  Prefetcher prefetcher(shape, tiling, start, [&](u32 stage) { stream.fetch(stage); });

  u32 columns[3];
  UNROLLED for (int i = 0; i < 3; ++i) {
    const u32 strip = lane / 4 % 2 + lane / 16 * 2, patch = lane / 8 % 2 * 4;
    columns[i] = stream.own(strip, patch + source_column() + 2 * i);
  }
  const Exchange exchange;
  const Epilogue epilogue = EPILOGUE;
  const Epilogue::Affine affine = epilogue.load_affine(channel);
  PartialSums<THREADS> sums = {tiling.block(size)};

  #pragma unroll 1
  for (int tile = blockIdx.y; tile < tiling.tiles; tile += gridDim.y) {
    const Strip strip(shape, tiling, tile);
    const Steps steps = steps_of(strip);
    const bool is_counted = MOMENTS && strip.image < batch->live;
    const int x = strip.x + lane / 16 * 4, y = strip.top + lane / 4 % 4;
    const u32 corner = in_register(size.pixel({strip.image, 0, y, x}) * size.c + channel);
    const int width = in_register(strip.exists ? size.w - x : 0);
    const int rows = in_register(strip.bottom - y);
    const auto offset = [&](int step, int i) {
      return corner + (step * TILE_H * size.w + i) * size.c;
    };
    const auto exists = [&](int step, int i) { return step * TILE_H < rows && i < width; };

    Window window = {};
    Epilogue::Inputs inputs[4] = {};
    const auto load_inputs = [&](int step) {
      UNROLLED for (int i = 0; i < 4; ++i) {
        if (exists(step, i)) inputs[i] = epilogue.load_inputs(offset(step, i));
      }
    };
    load_inputs(0);
    #pragma unroll 1
    for (int step = steps.first; step < steps.end; ++step) {
      if (step < steps.end_of_source) {
        const u32 stage = prefetcher.next();
        slide<false>(window);
        convolve(window, matrix, columns, stage);
      } else {
        __syncthreads();  // every warp has read the last exchange
        slide<true>(window);
      }
      if (step < 0) continue;

      Pack pixels[4];
      exchange(window[0], pixels);
      UNROLLED for (int i = 0; i < 4; ++i) {
        if (!exists(step, i)) continue;
        const Pack values = epilogue.apply(pixels[i], offset(step, i), affine, inputs[i]);
        store_pack(output + offset(step, i), values);
        if (is_counted) sums.add_moments(true, as_stored(output, values));
      }
      load_inputs(step + 1);
    }
  }
  if constexpr (MOMENTS) sums.write(moments);
}
