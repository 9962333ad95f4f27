// Linear layers, in int8 or in float32.
#include <algorithm>

#include "matrices.h"
#include "operation.h"
#include "top.h"

namespace specdec {
namespace {

Activation read_activation(Instruction& in) {
    static const std::map<std::string, Activation> kByName = {{"relu", Activation::kRelu},
                                                              {"gelu", Activation::kGelu},
                                                              {"gelu_tanh", Activation::kGeluTanh},
                                                              {"silu", Activation::kSilu}};
    if (!in.has("activation")) {
        return Activation::kNone;
    }
    auto found = kByName.find(in.text("activation"));
    require(found != kByName.end(), "the activation is unknown");
    return found->second;
}

// activation(input x weights + bias) * multiplier + addend
template <class LayerWeights>
struct Linear : Operation {
    Value input;
    int width;
    Value multiplier;
    Value addend;
    Value output;
    LayerWeights weights;
    const float* bias;
    Activation activation;

    explicit Linear(Instruction& in)
        : input(in.input()),
          width(in.size("width")),
          multiplier(in.optional_input("multiplier", width)),
          addend(in.optional_input("addend", width)),
          output(in.output(width)),
          weights(in, input.width, width),
          bias(in.optional_floats("bias", width)),
          activation(read_activation(in)) {}

    void run(Pass& pass) const override {
        Matrix from = pass.read(input);
        Matrix to = pass.write(output, from.count);
        const float* multipliers = multiplier ? pass.read(multiplier, from.count).data : nullptr;
        const float* addends = addend ? pass.read(addend, from.count).data : nullptr;
        weights.multiply(pass, from, {nullptr, bias, activation, multipliers, addends, to.data, to.stride});
    }
};

// The weights are floats of the instruction's `type`. Without one, they are int8.
std::unique_ptr<Operation> make_linear(Instruction& in) {
    return in.has("type") ? make<Linear<FloatWeights>>(in) : make<Linear<Int8Weights>>(in);
}

// Corrects each token's best few `logits` in place, with the part of the head's weights that int8 rounded away.
// Near ties are decided among those few, and reading their rows costs next to nothing.
struct Refine : Operation {
    static constexpr int kRefined = 8;
    static constexpr int kRemainderBits = 4;  // as export/graphs/weights.py writes them

    Value logits;
    Value states;
    const float* factors;
    Table& remainders;

    explicit Refine(Instruction& in)
        : logits(in.input()),
          states(in.input("states")),
          factors(in.optional_floats("factors", states.width)),
          remainders(
              in.machine.weights.table({in.offset("table"), logits.width, states.width, kRemainderBits, std::nullopt},
                                       in.floats("scales", logits.width))) {}

    void run(Pass& pass) const override {
        Matrix scores = pass.read(logits);
        Matrix inputs = pass.read(states, scores.count);
        std::vector<Scored> best(size_t(scores.count) * kRefined);
        pass.for_each(scores.count, logits.width, [&](int token, int) {
            find_top(pass.kernels, scores, token, logits.width, &best[size_t(token) * kRefined], kRefined);
        });

        float* state = pass.machine.scratch[0].reserve<float>(2 * inputs.stride);
        float* remainder = state + inputs.stride;
        for (int token = 0; token < scores.count; ++token) {
            for (int index = 0; index < states.width; ++index) {
                state[index] = inputs[token][index] * (factors ? factors[index] : 1);
            }
            for (int place = 0; place < kRefined; ++place) {
                const Scored& found = best[size_t(token) * kRefined + place];
                if (std::isfinite(found.value)) {
                    remainders.read_row(pass.kernels, found.index, remainder);
                    scores[token][found.index] += pass.kernels.dot(state, remainder, states.width);
                }
            }
        }
    }
};

}  // namespace

const Operations kLinearOperations = {{"linear", make_linear}, {"refine", make<Refine>}};

}  // namespace specdec
