// The screen of a head: an int8 copy of its float weights, which gives an upper bound on every logit.
//
// A token's logit is w.x + b. The screen evens out the channels with factors f, so that with u = w / f and y = x * f
// the logit is u.y + b. It rounds u to U and y to Y, and computes U.Y. By the Cauchy-Schwarz inequality, its error is
//
//     u.y - U.Y  =  (u - U).y + U.(y - Y)  <=  |u - U| |y| + |U| |y - Y|
//
// The norms of each token's weights are measured at load, and those of each state as it comes. So the bound holds for
// every model and input, and rests on no samples.
//
// Both products are computed in float32. A float32 sum of n terms is off by at most about n / 2^24 times the sum of the
// terms' magnitudes (Higham 2002, section 3.1). That sum is at most |u| |y| + |b| for the full product, and
// |U| (|y| + |y - Y|) + |b| for the screen. The bound allows for twice as much, which covers its own rounding too.
#pragma once

#include <vector>

#include "matrices.h"

namespace specdec {

class Screen {
public:
    // `bias` may be null.
    Screen(Machine& machine, const FloatWeights& head, const float* bias);
    Screen(const Screen&) = delete;

    // Writes a bound on each logit of each state, and then calls `use(row)`, perhaps on another thread. If a state is
    // too large or not finite, its bounds are not finite.
    template <class Use>
    void bound(Pass& pass, Matrix states, Matrix bounds, const Use& use) const {
        const Epilogue epilogue = {nullptr, biases_.data(), Activation::kNone, nullptr,
                                   nullptr, bounds.data,    bounds.stride};
        const QuantizedGroup* quantized = int8_.multiply(pass, states, epilogue);
        pass.for_each(states.count, vocabulary_, [&](int row, int) {
            add_margins(states[row], quantized + first_group(row, ceil_div(channels_, kGroup)), bounds[row]);
            use(row);
        });
    }

private:
    void choose_factors(const Kernels& kernels, const FloatWeights& head);
    void quantize(const float* panel, int panel_width, int first_token);
    void add_margins(const float* state, const QuantizedGroup* groups, float* logits) const;

    int channels_;
    int vocabulary_;
    float rounding_;  // the relative error that is allowed for a float32 sum over the channels
    std::vector<float> factors_;
    Memory levels_;
    std::vector<float> scales_;  // this and the next three are by token
    std::vector<float> biases_;
    std::vector<float> weight_errors_;  // |u - U|, plus the allowance for rounding in both products
    std::vector<float> weight_norms_;   // |U|
    Int8Weights int8_;
};

}  // namespace specdec
