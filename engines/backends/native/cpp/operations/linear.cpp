// Linear layers: quantize the rows, then multiply them by int8 weights.
#include <algorithm>

#include "operation.h"
#include "top.h"

namespace specdec {
namespace {

constexpr size_t kInputBytesInATask = 256 << 10;  // these stay in a core's own cache as it reads the panels
constexpr size_t kWeightBytesInATask = 32 << 10;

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

// activation((input * factors) x weights + bias) * multiplier + addend
struct Linear : Operation {
    Value input;
    int width;
    const float* factors;
    Value multiplier;
    Value addend;
    Value output;
    Product layer = {};  // the fields that are known at load

    explicit Linear(Instruction& in)
        : input(in.input()),
          width(in.size("width")),
          factors(in.optional_floats("factors", input.width)),
          multiplier(in.optional_input("multiplier", width)),
          addend(in.optional_input("addend", width)),
          output(in.output(width)) {
        layer.groups = ceil_div(input.width, kGroup);
        layer.weights = in.machine.weights.matrix(in.offset("weights"), input.width, width);
        layer.scales = in.floats("scales", width);
        layer.bias = in.optional_floats("bias", width);
        layer.activation = read_activation(in);
    }

    void run(Pass& pass) const override {
        Matrix from = pass.read(input);
        Matrix to = pass.write(output, from.count);
        Product product = layer;
        product.multiplier = multiplier ? pass.read(multiplier, from.count).data : nullptr;
        product.addend = addend ? pass.read(addend, from.count).data : nullptr;
        product.output = to.data;
        product.stride = to.stride;
        product.input = quantize(pass, from);
        multiply(pass, product, from.count);
    }

    const QuantizedGroup* quantize(Pass& pass, Matrix from) const {
        const int tiles = ceil_div(from.count, kTileRows);
        auto* groups = pass.machine.quantized.reserve<QuantizedGroup>(first_group(tiles * kTileRows, layer.groups));
        // By tile, since a tile's rows share cache lines.
        pass.for_each(tiles, size_t(kTileRows) * input.width, [&](int tile, int) {
            for (int row = tile * kTileRows; row < std::min((tile + 1) * kTileRows, from.count); ++row) {
                pass.kernels.quantize(from[row], factors, input.width, groups + first_group(row, layer.groups));
            }
        });
        return groups;
    }

    void multiply(Pass& pass, const Product& product, int rows) const {
        const int most_rows = int(kInputBytesInATask / (product.groups * sizeof(QuantizedGroup))) + 1;
        const int task_rows = round_up(ceil_div(rows, ceil_div(rows, most_rows)), kTileRows);
        const int panels = ceil_div(width, kPanel);
        const int task_panels = std::max(int(kWeightBytesInATask / panel_bytes(product.groups)), 1);
        const int across = ceil_div(panels, task_panels);
        const int64_t tasks = int64_t(across) * ceil_div(rows, task_rows);
        pass.machine.pool.run(int(require_within("a product's size", tasks, 1, INT32_MAX)), [&](int task, int) {
            int row = task / across * task_rows;
            int panel = task % across * task_panels;
            pass.kernels.multiply(product, {row, std::min(row + task_rows, rows)},
                                  {panel, std::min(panel + task_panels, panels)});
        });
    }
};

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
          remainders(in.machine.weights.table({in.offset("table"), logits.width, states.width, kRemainderBits},
                                              in.offset("scales"))) {}

    void run(Pass& pass) const override {
        Matrix scores = pass.read(logits);
        Matrix inputs = pass.read(states, scores.count);
        std::vector<Scored> best(size_t(scores.count) * kRefined);
        pass.for_each(scores.count, logits.width, [&](int token, int) {
            find_top(pass.kernels, scores[token], logits.width, &best[size_t(token) * kRefined], kRefined);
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

const Operations kLinearOperations = {{"linear", make<Linear>}, {"refine", make<Refine>}};

}  // namespace specdec
