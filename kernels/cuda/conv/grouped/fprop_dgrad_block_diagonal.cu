// fprop or dgrad of narrow groups on the tensor cores, with the fused epilogue and moments.
//
// Layout: as in block_diagonal.cuh. M is pixels, and N and K are the block's 32 channels. Quad lane
// t loads pack t of a pixel, whose first and second halves are its A fragments for the two k-steps.
// Its accumulators in the four N tiles are pack t of the result, so the epilogue needs no staging.
// Threads: blockIdx.x selects 32 channels. Blocks are persistent, and their warps stride over the
// (tile of TILE_M pixels, phase) pairs with blockIdx.y.
// Defines:
//   TILE_M   pixels that a warp computes at once
#include "common/partial_sums.cuh"
#include "conv/epilogue.cuh"
#include "conv/grouped/block_diagonal.cuh"

constexpr int LANE_PIXELS = TILE_M / 8;  // rows quad(), quad() + 8 and so on

// Expands the block's weights into B fragments, TAPS x 4 N tiles x 32 lanes. A lane's fragments for
// both k-steps are one pack: the weights from source pack t to the quad's destination channel.
DEVICE void expand_weights(Working* fragments, const Working* weights, int first_channel,
                           int channels) {
  #pragma unroll 1
  for (int i = threadIdx.x; i < TAPS * 4 * 32; i += THREADS) {
    const Working* tap_weights = weights + i / (4 * 32) * GROUP_SIZE * channels;
    const int n_tile = i / 32 % 4;
    const int destination = first_channel + quad() / 2 * 8 + 2 * n_tile + quad() % 2;
    Pack values;
    FOR_PACK(k) {
      const int source = first_channel + 8 * quad_lane() + k;
      const int at = DGRAD ? weight_offset(destination, source, channels)
                           : weight_offset(source, destination, channels);
      values[k] = at >= 0 ? load(tap_weights + at) : 0;
    }
    store_pack(fragments + 8 * i, values);
  }
  __syncthreads();
}

// Adds one tap. `pixels` are this lane's packs, and `fragments` its weights for the first N tile.
DEVICE void multiply(float (&acc)[TILE_M / 16][4][4], const uint4 (&pixels)[LANE_PIXELS],
                     const uint4* fragments) {
  UNROLLED for (int n = 0; n < 4; ++n) {
    const uint4 b = fragments[32 * n];
    UNROLLED for (int m = 0; m < TILE_M / 16; ++m) {
      const uint4 top = pixels[2 * m];
      const uint4 bottom = pixels[2 * m + 1];
      // Groups of up to 4 never join the two halves of a pack, so one k-step is all zeros.
      if (GROUP_SIZE > 4 || n < 2) mma(acc[m][n], {top.x, bottom.x, top.y, bottom.y}, b.x, b.y);
      if (GROUP_SIZE > 4 || n >= 2) mma(acc[m][n], {top.z, bottom.z, top.w, bottom.w}, b.z, b.w);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM)
fprop_dgrad_block_diagonal(const Working* __restrict__ source, const Working* __restrict__ weights,
                           const Shape shape, EPILOGUE_PARAMETERS, const Step* step,
                           float* moments) {
  wait_for_predecessors();
  const u32 channels = shape.source.c;
  const int tiles = (shape.pixels + TILE_M - 1u) / TILE_M * PHASES;
  expand_weights((Working*)dynamic_shared(), weights, 32 * blockIdx.x, channels);
  const uint4* fragments = (const uint4*)dynamic_shared() + threadIdx.x % 32;
  const int channel = 32 * blockIdx.x + 8 * quad_lane();
  const bool has_channels = EVEN_N || channel < channels;
  const int live_size = MOMENTS ? step->live * image.size.value : 0;
  const Epilogue epilogue = EPILOGUE;
  PartialSums<THREADS> sums = {{channels, 4, THREADS / 4}};

  #pragma unroll 1
  for (int tile = blockIdx.y * WARPS + threadIdx.x / 32; tile < tiles; tile += gridDim.y * WARPS) {
    const Phase phase(shape, tile % PHASES);
    const int first_pixel = tile / PHASES * TILE_M + quad();
    Position origins[LANE_PIXELS];  // pixels past the end repeat the last, and are not stored
    UNROLLED for (int i = 0; i < LANE_PIXELS; ++i) {
      origins[i] = shape.window_origin(min(first_pixel + 8 * i, shape.pixels - 1));
    }

    float acc[TILE_M / 16][4][4] = {};
    #pragma unroll 1
    for (int t = 0; t < phase.taps(); ++t) {
      const Position displacement = phase.displacement(t, has_channels ? channel : 0);
      uint4 pixels[LANE_PIXELS];
      UNROLLED for (int i = 0; i < LANE_PIXELS; ++i) {
        const Position position = origins[i] + displacement;
        const uint4* from = (const uint4*)(source + position.offset);
        pixels[i] = has_channels && shape.in_bounds(position) ? __ldg(from) : uint4{};
      }
      multiply(acc, pixels, fragments + phase.tap(t).number * 4 * 32);
    }

    // Load all of the epilogue's inputs before the first store, which might alias them.
    const Epilogue::Affine affine = epilogue.load_affine(has_channels ? channel : 0);
    Pack results[LANE_PIXELS];
    int at[LANE_PIXELS];
    UNROLLED for (int i = 0; i < LANE_PIXELS; ++i) {
      const int pixel = phase.destination(first_pixel + 8 * i);
      at[i] = pixel >= 0 && has_channels ? int(pixel * channels + channel) : -1;
      FOR_PACK(k) results[i][k] = acc[i / 2][k / 2][i % 2 * 2 + k % 2];
      const u32 safe = max(at[i], 0);
      results[i] = epilogue.apply(results[i], safe, affine, epilogue.load_inputs(safe));
    }
    UNROLLED for (int i = 0; i < LANE_PIXELS; ++i) {
      if (at[i] < 0) continue;
      store_pack(output + at[i], results[i]);
      if (MOMENTS && at[i] < live_size) sums.add_moments(true, as_stored(output, results[i]));
    }
  }
  if constexpr (MOMENTS) sums.write(moments);
}
