// The head of an exact model, which finds the best token without reading most of its float weights.
//
// The screen gives an upper bound on every logit. Only the panels whose bound reaches the best logit are then
// multiplied in float32, by the same kernel as the full product. So the best token and its logit are the full
// product's, bit for bit.
#include <algorithm>
#include <numeric>

#include "operation.h"
#include "screen.h"
#include "top.h"
#include "wants.h"

namespace specdec {
namespace {

// Gives the logits of `input`. If a pass wants only the best tokens, logits that cannot be the best may be minus
// infinity.
struct ScreenedHead : Operation {
    Value input;
    int width;
    Value output;
    FloatWeights weights;
    const float* bias;
    Screen screen;

    explicit ScreenedHead(Instruction& in)
        : input(in.input()),
          width(in.size("width")),
          output(in.output(width)),
          weights(in, input.width, width),
          bias(in.optional_floats("bias", width)),
          screen(in.machine, weights, bias) {}

    void run(Pass& pass) const override {
        Matrix states = pass.read(input, pass.tokens());
        Matrix logits = pass.write(output, pass.tokens());
        const Epilogue exact = {nullptr, bias, Activation::kNone, nullptr, nullptr, logits.data, logits.stride};
        const int32_t* wants = pass.integers("wants", pass.batch()).data;
        if (std::any_of(wants, wants + pass.batch(), [](int32_t bits) { return bits != 0; })) {
            weights.multiply(pass, states, exact);
            return;
        }

        const std::vector<Edits> edits = read_edits(pass, width);
        const FloatProduct product = weights.product(states, exact);
        std::vector<std::vector<int>> panels_by_row(pass.tokens());
        screen.bound(pass, states, logits, [&](int row) {
            panels_by_row[row] = panels_in_reach(pass.kernels, product, row, edits[row]);
            std::fill_n(logits[row], width, -INFINITY);
        });
        score_panels(pass, product, panels_by_row);
    }

    // Lists the panels that could hold a row's best logit after the edits. That row of the product's output
    // holds the bounds, and is overwritten.
    std::vector<int> panels_in_reach(const Kernels& kernels, const FloatProduct& product, int row,
                                     const Edits& edits) const {
        float* bounds = product.epilogue.output + row * product.epilogue.stride;
        const int size = kernels.float_panel;
        apply(edits, bounds);  // an edit keeps the order of two values, so the result bounds the edited logit
        Scored likeliest;
        find_top(kernels, bounds, width, &likeliest, 1);
        if (!std::isfinite(likeliest.value)) {  // the state overflowed, or every token is banned
            std::vector<int> all(ceil_div(width, size));
            std::iota(all.begin(), all.end(), 0);
            return all;
        }

        // The best logit is at least the likeliest token's exact logit. A bound that only equals it may be a tie.
        const int first = likeliest.index / size;
        kernels.multiply_floats(product, {row, row + 1}, {first, first + 1});
        const float least_best = edited(edits, likeliest.index, bounds[likeliest.index]);
        const float just_below = std::nextafter(least_best, -INFINITY);
        std::vector<int> panels = {first};
        int index = 0;
        while ((index = kernels.find_above(bounds, {index, width}, just_below)) < width) {
            panels.push_back(index / size);
            index = round_up(index + 1, size);
        }
        return panels;
    }

    // Multiplies each panel once, from the first row that needs it to the last. So even if the model is unsure in
    // every row, this takes no longer than the full product.
    static void score_panels(Pass& pass, const FloatProduct& product,
                             const std::vector<std::vector<int>>& panels_by_row) {
        std::map<int, Range> rows_by_panel;
        for (int row = 0; row < pass.tokens(); ++row) {
            for (int panel : panels_by_row[row]) {
                rows_by_panel.try_emplace(panel, Range{row, row}).first->second.end = row + 1;
            }
        }
        const std::vector<std::pair<int, Range>> tasks(rows_by_panel.begin(), rows_by_panel.end());
        pass.machine.pool.run(int(tasks.size()), [&](int task, int) {
            const auto& [panel, rows] = tasks[task];
            pass.kernels.multiply_floats(product, rows, {panel, panel + 1});
        });
    }
};

}  // namespace

const Operations kHeadOperations = {{"screened_head", make<ScreenedHead>}};

}  // namespace specdec
