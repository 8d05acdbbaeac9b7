// The element-wise function and dropout that a kernel applies, and their gradient's factor.
// Defines: FUNCTION, FUNCTION_A, FUNCTION_B, DROPOUT_RATE and DROPOUT_SALT, from functions.py.
#pragma once
#include "common/random.cuh"
#include "common/records.cuh"

enum class Function {
  identity, relu, leaky_relu, tanh, scaled_tanh, sigmoid, gelu, silu,
  clamp, reciprocal, sqrt, log, sin, cos
};
constexpr Function CHOSEN = Function::FUNCTION;
constexpr float TANH_HEIGHT = 1.7159f, TANH_RATE = 2.0f / 3;
constexpr float KEEP_RATE = 1 - DROPOUT_RATE;

DEVICE float logistic(float x) { return __fdividef(1, 1 + __expf(-x)); }
DEVICE float normal_density(float x) { return exp2f(-0.72134752f * x * x - 1.32574806f); }  // base 2, as the GPU has it

// Abramowitz and Stegun's 26.2.17, good to 1e-7. Unlike erff, it shares its exponential with
// the density that gelu's slope needs too.
DEVICE float normal_cdf(float x) {
  const float t = __fdividef(1, 1 + 0.2316419f * fabsf(x));
  const float series = 1.781477937f + t * (-1.821255978f + t * 1.330274429f);
  const float tail = normal_density(x) * t * (0.319381530f + t * (-0.356563782f + t * series));
  return x < 0 ? tail : 1 - tail;
}

// Comparisons rather than fmaxf, which would hide a NaN from the trainer.
DEVICE float activate(float x) {
  switch (CHOSEN) {
    case Function::relu: return x < 0 ? 0 : x;
    case Function::leaky_relu: return x < 0 ? FUNCTION_A * x : x;
    case Function::tanh: return tanhf(x);
    case Function::scaled_tanh: return TANH_HEIGHT * tanhf(TANH_RATE * x);
    case Function::sigmoid: return logistic(x);
    case Function::gelu: return x * normal_cdf(x);
    case Function::silu: return x * logistic(x);
    case Function::clamp: return x < FUNCTION_A ? FUNCTION_A : x > FUNCTION_B ? FUNCTION_B : x;
    case Function::reciprocal: return 1 / x;
    case Function::sqrt: return sqrtf(x);
    case Function::log: return logf(x);
    case Function::sin: return sinf(x);
    case Function::cos: return cosf(x);
    default: return x;
  }
}

// For monotonic functions. `y` is as stored, after dropout.
DEVICE float slope_from_output(float y) {
  y *= KEEP_RATE;
  switch (CHOSEN) {
    case Function::relu: return y > 0;
    case Function::leaky_relu: return y > 0 ? 1 : FUNCTION_A;
    case Function::tanh: return 1 - y * y;
    case Function::scaled_tanh: return TANH_RATE * (TANH_HEIGHT - y * y * (1 / TANH_HEIGHT));
    case Function::sigmoid: return y * (1 - y);
    default: return 1;
  }
}

DEVICE float slope_from_input(float x) {
  switch (CHOSEN) {
    case Function::relu: return x > 0;
    case Function::gelu: return normal_cdf(x) + x * normal_density(x);
    case Function::silu: return logistic(x) * (1 + x * (1 - logistic(x)));
    case Function::clamp: return x > FUNCTION_A && x < FUNCTION_B;
    case Function::reciprocal: return -1 / (x * x);
    case Function::sqrt: return 0.5f * rsqrtf(x);
    case Function::log: return 1 / x;
    case Function::sin: return cosf(x);
    case Function::cos: return -sinf(x);
    default: return slope_from_output(activate(x) / KEEP_RATE);
  }
}

// `element` counts through one image's D x H x W x C, without padding.
DEVICE float dropout_factor(const Target* targets, int image, int element) {
  if (DROPOUT_RATE == 0) return 1;
  return uniform(derive(targets[image].key, DROPOUT_SALT), element) >= DROPOUT_RATE ? 1 / KEEP_RATE : 0;
}
