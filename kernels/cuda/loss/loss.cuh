// One image's loss, its gradient, and whether its prediction is right; see ops.Loss.
//
// Layout: the logits, their gradient and each row of `target_table` have PADDED_CLASSES elements.
// Threads: the block's first LOSS_THREADS, which are one warp or all of it, stride over the
// classes. A softmax makes three passes over the logits. Sigmoids need only one.
// Defines:
//   D_LOGITS_TYPE      the element type of the gradient
//   NUM_CLASSES        classes, without padding
//   KIND               the loss, as named in `Kind`
//   HAS_TARGET_TABLE   whether a label stands for a row of `target_table`, or for a one-hot row
//   LOSS_THREADS       the threads that take part
#pragma once
#include "common/numbers.cuh"
#include "common/records.cuh"
#include "common/reduce.cuh"

enum class Kind { cross_entropy, binary_cross_entropy, mse };
constexpr Kind LOSS = Kind::KIND;
constexpr bool IS_BINARY = LOSS == Kind::binary_cross_entropy;
constexpr int PADDED_CLASSES = 8 * ceil_div(NUM_CLASSES, 8);
constexpr float PER_CLASS = 1.0f / NUM_CLASSES;

// Calls visit(class) for each of this thread's classes below `End`.
template <int End, int Unroll, class Visit> DEVICE void for_each_class(Visit visit) {
  #pragma unroll Unroll
  for (int first = 0; first < End; first += LOSS_THREADS) {
    if (first + threadIdx.x < End) visit(first + threadIdx.x);
  }
}

struct Softmax {
  float max_logit = 0, log_sum_exp = 0;
  int prediction = 0;  // the first class with the largest logit
};

DEVICE Softmax softmax_of(const float* logits) {
  float max_logit = logits[0];
  for_each_class<NUM_CLASSES, 4>([&](int c) { max_logit = fmaxf(max_logit, logits[c]); });
  max_logit = block_reduce<LOSS_THREADS>(max_logit, Max());

  int prediction = NUM_CLASSES - 1;  // it indexes the table, even if every logit is NaN
  float sum_exp = 0;
  for_each_class<NUM_CLASSES, 1>([&](int c) {
    if (logits[c] == max_logit) prediction = min(prediction, c);
    sum_exp += expf(logits[c] - max_logit);
  });
  prediction = block_reduce<LOSS_THREADS>(prediction, Min());
  return {max_logit, LOSS == Kind::mse ? 0 : logf(block_sum<LOSS_THREADS>(sum_exp)), prediction};
}

struct Term {
  float loss, gradient;
};

DEVICE Term term_of(float logit, float wanted, const Softmax& softmax) {
  if constexpr (LOSS == Kind::mse) {
    const float error = logit - wanted;
    return {error * error * PER_CLASS, 2 * error * PER_CLASS};
  } else if constexpr (IS_BINARY) {
    // The exponent is never positive, so nothing overflows.
    const float log_probability = fminf(logit, 0.0f) - logf(1 + expf(-fabsf(logit)));
    return {(1 - wanted) * logit - log_probability, expf(log_probability) - wanted};
  } else {
    const float log_probability = logit - softmax.max_logit - softmax.log_sum_exp;
    return {-wanted * log_probability, expf(log_probability) - wanted};
  }
}

// Writes d_logits, times `scale`, and returns the image's entry in the log.
DEVICE float2 image_loss(const float* logits, const Target& target, const float* target_table,
                         float smoothing, float weight, float scale, D_LOGITS_TYPE* d_logits) {
  const Softmax softmax = IS_BINARY ? Softmax{} : softmax_of(logits);
  const auto target_of = [&](int label, int c) -> float {
    return HAS_TARGET_TABLE ? target_table[(i64)label * PADDED_CLASSES + c] : c == label;
  };
  const float predicted_target = target_of(target.labels[0], softmax.prediction);

  float total = 0;
  int mistakes = 0;
  for_each_class<PADDED_CLASSES, 1>([&](int c) {
    float gradient = 0;
    if (c < NUM_CLASSES) {
      // With mixup or CutMix, an image has a second label.
      UNROLLED for (int j = 0; j < 2; ++j) {
        const float uniform = IS_BINARY ? 0.5f : PER_CLASS;
        const float wanted = smoothing * uniform + (1 - smoothing) * target_of(target.labels[j], c);
        const Term term = term_of(logits[c], wanted, softmax);
        const float factor = weight * target.weights[j];
        total += factor * term.loss;
        gradient += factor * term.gradient;
      }
      const float own = target_of(target.labels[0], c);
      mistakes += IS_BINARY ? (logits[c] > 0) != (own > 0.5f) : own > predicted_target;
    }
    store(d_logits + c, gradient * scale);
  });
  total = block_sum<LOSS_THREADS>(total);
  // A one-hot row needs no reduction to show whether the prediction has its largest target.
  const bool right = HAS_TARGET_TABLE || IS_BINARY ? block_sum<LOSS_THREADS>(mistakes) == 0
                                                   : predicted_target == 1;
  return make_float2(total, right);
}
