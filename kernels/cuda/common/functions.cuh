// The activation function and the dropout that a kernel applies, and their derivatives.
//
// Defines:
//   FUNCTION                     a member of Function
//   FUNCTION_A, FUNCTION_B       leaky_relu's negative slope, or the bounds of clamp
//   DROPOUT_RATE, DROPOUT_SALT   the probability of a zero, and this layer's hash salt
#pragma once
#include "common/random.cuh"
#include "common/records.cuh"

enum class Function {
  identity, relu, leaky_relu, tanh, scaled_tanh, sigmoid, gelu, silu, hard_sigmoid, hard_swish,
  clamp, reciprocal, sqrt, exp, log, sin, cos
};
constexpr Function ACTIVATION = Function::FUNCTION;

// LeCun's scaled tanh is TANH_AMPLITUDE * tanh(TANH_SLOPE * x).
constexpr float TANH_AMPLITUDE = 1.7159f;
constexpr float TANH_SLOPE = 2.0f / 3;
constexpr float KEEP_RATE = 1 - DROPOUT_RATE;

DEVICE float sigmoid(float x) { return __fdividef(1, 1 + __expf(-x)); }

// This and `activate` compare rather than call fmaxf, which would drop a NaN and so hide a run's
// divergence from the trainer.
DEVICE float clamp(float x, float low, float high) { return x < low ? low : x > high ? high : x; }

DEVICE float hard_sigmoid(float x) { return clamp(x * (1.0f / 6) + 0.5f, 0, 1); }

// exp(-x^2 / 2) / sqrt(2 pi), written in base 2 because that is the GPU's native exponential.
DEVICE float normal_pdf(float x) { return exp2f(-0.72134752f * x * x - 1.32574806f); }

// The normal distribution's mass beyond |x|, to 2e-6. The exponent is a minimax fit, weighted so
// that GELU is within 6e-7. It takes half the instructions of erff, which a GEMM's epilogue feels.
DEVICE float normal_tail(float x) {
  const float a = fabsf(x);
  const float series = -0.0522095023f + a * (0.00722390533f - a * 0.000491614995f);
  return exp2f(-1 + a * (-1.15102275f + a * (-0.459531755f + a * series)));
}

DEVICE float normal_cdf(float x) { return x < 0 ? normal_tail(x) : 1 - normal_tail(x); }

template <Function F = ACTIVATION> DEVICE float activate(float x) {
  switch (F) {
    case Function::relu: return x < 0 ? 0 : x;
    case Function::leaky_relu: return x < 0 ? FUNCTION_A * x : x;
    case Function::tanh: return tanhf(x);
    case Function::scaled_tanh: return TANH_AMPLITUDE * tanhf(TANH_SLOPE * x);
    case Function::sigmoid: return sigmoid(x);
    case Function::gelu: return fmaxf(x, 0) - fabsf(x) * normal_tail(x);
    case Function::silu: return x * sigmoid(x);
    case Function::hard_sigmoid: return hard_sigmoid(x);
    case Function::hard_swish: return x * hard_sigmoid(x);
    case Function::clamp: return clamp(x, FUNCTION_A, FUNCTION_B);
    case Function::reciprocal: return 1 / x;
    case Function::sqrt: return sqrtf(x);
    case Function::exp: return expf(x);
    case Function::log: return logf(x);
    case Function::sin: return sinf(x);
    case Function::cos: return cosf(x);
    default: return x;
  }
}

// For the functions whose output determines their derivative. `y` is the output after dropout.
DEVICE float derivative_from_output(float y) {
  y *= KEEP_RATE;  // undoes dropout's scaling
  switch (ACTIVATION) {
    case Function::relu: return y > 0;
    case Function::leaky_relu: return y > 0 ? 1 : FUNCTION_A;
    case Function::tanh: return 1 - y * y;
    case Function::scaled_tanh: return TANH_SLOPE * (TANH_AMPLITUDE - y * y * (1 / TANH_AMPLITUDE));
    case Function::sigmoid: return y * (1 - y);
    default: return 1;
  }
}

DEVICE float derivative_from_input(float x) {
  switch (ACTIVATION) {
    case Function::relu: return x > 0;
    case Function::gelu: return normal_cdf(x) + x * normal_pdf(x);
    case Function::silu: return sigmoid(x) * (1 + x * (1 - sigmoid(x)));
    case Function::hard_sigmoid: return x > -3 && x < 3 ? 1.0f / 6 : 0;
    case Function::hard_swish: return x <= -3 ? 0 : x >= 3 ? 1 : x * (1.0f / 3) + 0.5f;
    case Function::clamp: return x > FUNCTION_A && x < FUNCTION_B;
    case Function::reciprocal: return -1 / (x * x);
    case Function::sqrt: return 0.5f * rsqrtf(x);
    case Function::exp: return expf(x);
    case Function::log: return 1 / x;
    case Function::sin: return cosf(x);
    case Function::cos: return -sinf(x);
    default: return derivative_from_output(activate(x) / KEEP_RATE);
  }
}

// 0 for a dropped element, and 1 / KEEP_RATE for a kept one. No mask is stored: the backward pass
// computes the same hash. `element` is the index in one image's D x H x W x C, without padding.
DEVICE float dropout_factor(const Target* targets, int image, int element) {
  if (DROPOUT_RATE == 0) return 1;
  const float draw = uniform(derive(targets[image].key, DROPOUT_SALT), element);
  return draw >= DROPOUT_RATE ? 1 / KEEP_RATE : 0;
}
