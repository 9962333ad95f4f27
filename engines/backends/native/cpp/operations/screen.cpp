#include "screen.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <cstring>

namespace specdec {
namespace {

constexpr int kFurtherRoundings = 16;  // besides one for each channel: for the scales, the bias and the margins
constexpr int kSampledPanels = 64;     // any factors give a true bound, so a sample of the tokens can choose them
constexpr int kLargestExponent = 10;   // of a factor, and of its inverse

// This is added to each norm, to cover values whose squares underflow. It also gives a token of zeros a scale.
constexpr float kLeastNorm = 1e-15f;
// Beyond this norm of a state, either product could overflow in a partial sum, and the bounds are infinite.
constexpr double kLargestNorm = 1e15;

}  // namespace

Screen::Screen(Machine& machine, const FloatWeights& head, const float* bias)
    : channels_(head.shape().inputs),
      vocabulary_(head.shape().outputs),
      rounding_((channels_ + kFurtherRoundings) * FLT_EPSILON),
      factors_(round_up(channels_, kGroup)),
      levels_(ceil_div(vocabulary_, kPanel) * panel_bytes(ceil_div(channels_, kGroup))),
      scales_(round_up(vocabulary_, kPanel)),
      biases_(scales_.size()),
      weight_errors_(scales_.size()),
      weight_norms_(scales_.size()),
      int8_(channels_, vocabulary_, factors_.data(), levels_.as<uint8_t>(), scales_.data()) {
    const Kernels& kernels = machine.kernels;
    choose_factors(kernels, head);
    machine.pool.run(ceil_div(vocabulary_, kernels.float_panel), [&](int index, int thread) {
        float* panel = machine.scratch[thread].reserve<float>(size_t(channels_) * kernels.float_panel);
        head.widen_panel(kernels, index, panel);
        for (int column = 0; column < kernels.float_panel; column += kBlock) {
            quantize(panel + column, kernels.float_panel, index * kernels.float_panel + column);
        }
    });
    int8_.measure(machine);
    // Raise each bias by its allowance for rounding, and by FLT_MIN for products that underflow. Minus infinity stays.
    for (int token = 0; token < vocabulary_; ++token) {
        const float own = bias ? bias[token] : 0;
        biases_[token] = own * (1 + std::copysign(2 * rounding_, own)) + FLT_MIN;
    }
}

// Each factor is a power of two, so that applying it rounds nothing. It is near the norm of its channel's weights.
void Screen::choose_factors(const Kernels& kernels, const FloatWeights& head) {
    const int width = kernels.float_panel;
    const int panels = ceil_div(vocabulary_, width);
    std::vector<float> panel(size_t(channels_) * width);
    std::vector<double> squares(channels_, DBL_MIN);
    for (int index = 0; index < panels; index += ceil_div(panels, kSampledPanels)) {
        head.widen_panel(kernels, index, panel.data());
        for (size_t at = 0; at < panel.size(); ++at) {
            squares[at / width] += std::isfinite(panel[at]) ? double(panel[at]) * panel[at] : 0;
        }
    }
    std::vector<double> sorted = squares;
    std::sort(sorted.begin(), sorted.end());
    for (int channel = 0; channel < channels_; ++channel) {
        const double exponent = (std::log2(squares[channel]) - std::log2(sorted[channels_ / 2])) / 2;
        factors_[channel] =
            std::ldexp(1.0f, std::clamp(int(std::lround(exponent)), -kLargestExponent, kLargestExponent));
    }
}

// Rounds the weights of kBlock tokens, which are the first columns of `panel`, and measures their norms.
void Screen::quantize(const float* panel, int panel_width, int first_token) {
    float peaks[kBlock];
    std::fill_n(peaks, kBlock, kLeastNorm);
    for (int channel = 0; channel < channels_; ++channel) {
        const float* weights = panel + size_t(channel) * panel_width;
        const float inverse = 1 / factors_[channel];
        for (int token = 0; token < kBlock; ++token) {
            peaks[token] = std::max(peaks[token], std::abs(weights[token] * inverse));
        }
    }
    float scales[kBlock], steps[kBlock];
    for (int token = 0; token < kBlock; ++token) {
        scales[token] = peaks[token] / kLevels;
        steps[token] = kLevels / peaks[token];
    }

    float error_squares[kBlock] = {}, squares[kBlock] = {};
    uint8_t* packed = levels_.as<uint8_t>() + first_token / kPanel * panel_bytes(ceil_div(channels_, kGroup));
    for (int channel = 0; channel < channels_; ++channel) {
        const float* weights = panel + size_t(channel) * panel_width;
        const float inverse = 1 / factors_[channel];
        float shifted[kBlock];
        for (int token = 0; token < kBlock; ++token) {
            const float evened = weights[token] * inverse;
            shifted[token] = evened * steps[token] + kRounder;
            const float rounded = (shifted[token] - kRounder) * scales[token];
            error_squares[token] += (evened - rounded) * (evened - rounded);
            squares[token] += rounded * rounded;
        }
        uint32_t levels[kBlock];  // in the low byte
        std::memcpy(levels, shifted, sizeof levels);
        for (int token = 0; token < kBlock; ++token) {
            packed[int8_place(channel, first_token % kPanel + token)] = uint8_t(levels[token] + kWeightOffset);
        }
    }
    for (int token = 0; token < kBlock; ++token) {
        const float error = std::sqrt(error_squares[token]) * (1 + rounding_) + kLeastNorm;
        const float norm = std::sqrt(squares[token]) * (1 + rounding_) + kLeastNorm;
        scales_[first_token + token] = scales[token];
        const float both_norms = error + 2 * norm;  // at least |u| + |U|
        weight_errors_[first_token + token] = (error + rounding_ * both_norms) * (1 + rounding_);
        weight_norms_[first_token + token] = norm * (1 + rounding_);
    }
}

// Turns one state's approximate logits into upper bounds. `groups` is the state as the int8 product rounded it.
void Screen::add_margins(const float* state, const QuantizedGroup* groups, float* logits) const {
    double squares = 0;
    double error_squares = 0;
    for (int channel = 0; channel < channels_; ++channel) {
        const QuantizedGroup& group = groups[size_t(channel / kGroup) * kTileRows];
        const double evened = double(state[channel]) * factors_[channel];
        const double error = evened - double(group.values[channel % kGroup]) * group.scale;
        squares += evened * evened;
        error_squares += error * error;
    }
    const float state_norm = std::sqrt(squares) < kLargestNorm ? float(std::sqrt(squares)) + kLeastNorm : INFINITY;
    const float state_error = float(std::sqrt(error_squares)) + kLeastNorm;
    const float* errors = weight_errors_.data();
    const float* norms = weight_norms_.data();
    for (int token = 0, end = vocabulary_; token < end; ++token) {
        logits[token] += errors[token] * state_norm + norms[token] * state_error;
    }
}

}  // namespace specdec
