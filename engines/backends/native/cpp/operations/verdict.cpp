// The end of the verifier: from logits to what each row's search needs. engines/bundle/signatures.py has the tensors.
#include <algorithm>

#include "operation.h"
#include "top.h"
#include "wants.h"

namespace specdec {
namespace {

// A speech model's timestamp rules, as in engines/verifier/logits.py.
void apply_bounds(const Kernels& kernels, const Bounds& bounds, float* logits, int width) {
    const auto [first_text, end_text] = bounds.text;
    const auto [first_timestamp, end_timestamp] = bounds.timestamps;
    std::fill(logits, logits + first_text, -INFINITY);
    std::fill(logits + end_text, logits + first_timestamp, -INFINITY);
    std::fill(logits + end_timestamp, logits + width, -INFINITY);
    Scored best;
    find_top(kernels, logits + first_timestamp, end_timestamp - first_timestamp, &best, 1);
    if (!std::isfinite(best.value)) {
        return;
    }
    const float total = kernels.sum_exp(logits + first_timestamp, end_timestamp - first_timestamp, best.value);
    const float together = best.value + std::log(total);
    if (kernels.find_above(logits, {first_text, end_text}, together) == end_text) {
        std::fill(logits + first_text, logits + end_text, -INFINITY);
    }
}

// The caller's tensors, each checked to have room for every token.
struct VerdictTensors {
    Span<int32_t> ids, wants, best, ranks, top_ids;
    Span<float> logits, scores, gaps, top_scores, top_logprobs;
    int top;  // entries for each token
    std::vector<Edits> edits;

    VerdictTensors(const Pass& pass, int vocabulary) {
        const size_t tokens = pass.tokens();
        ids = pass.integers("ids", tokens);
        wants = pass.integers("wants", pass.batch());
        best = pass.integers("best", tokens);
        ranks = pass.integers("ranks", tokens);
        top_ids = pass.integers("top_ids", tokens);
        logits = pass.floats("logits", tokens * vocabulary);
        scores = pass.floats("scores", tokens);
        gaps = pass.floats("gaps", tokens);
        top_scores = pass.floats("top_scores", top_ids.size);
        top_logprobs = pass.floats("top_logprobs", top_ids.size);
        top = int(require_within("the number of top tokens", top_ids.size / tokens, 1, kLargestSize));
        for (size_t token = 0; token < tokens; ++token) {
            require_within("a token", ids[token], 0, vocabulary - 1);
        }
        edits = read_edits(pass, vocabulary);
    }
};

struct Verdict : Operation {
    Value input;
    bool bounded;  // if set, it reads `bounds` and writes `best_logprobs`

    explicit Verdict(Instruction& in) : input(in.input()), bounded(in.flag("bounded")) {}

    void run(Pass& pass) const override {
        Matrix rows = pass.read(input, pass.tokens());
        const VerdictTensors tensors(pass, input.width);
        const std::vector<Bounds> all_bounds = read_bounds(pass, bounded, input.width);
        float* best_logprobs = bounded ? pass.floats("best_logprobs", pass.tokens()).data : nullptr;
        pass.for_each(pass.tokens(), input.width, [&](int token, int) {
            const Row& row = pass.rows()[pass.row_of_token(token)];
            const int wants = tensors.wants[pass.row_of_token(token)];
            float* logits = rows[token];
            const Bounds* bounds = bounded ? &all_bounds[token] : nullptr;
            if (wants & kWantsLogits) {
                std::copy_n(logits, input.width, &tensors.logits[size_t(token) * input.width]);
            }
            if (!(wants & kWantsTop)) {
                apply(tensors.edits[token], logits);
                if (bounds) {
                    apply_bounds(pass.kernels, *bounds, logits, input.width);
                }
            }
            Scored best;
            find_top(pass.kernels, rows, token, input.width, &best, 1);
            tensors.best[token] = best.index;
            tensors.scores[token] = best.value;
            if (wants & kWantsRanks && token + 1 < row.first_token + row.width) {
                const float drafted = logits[tensors.ids[token + 1]];
                auto beats_it = [&](float logit) { return logit > drafted; };
                tensors.ranks[token] = int(std::count_if(logits, logits + input.width, beats_it));
                tensors.gaps[token] = best.value - drafted;
            }
            if (wants & kWantsTop) {
                write_top(pass.kernels, tensors, token, logits, best.value, bounds, best_logprobs);
            } else if (bounded) {
                best_logprobs[token] = -std::log(pass.kernels.sum_exp(logits, input.width, best.value));
            }
        });
    }

    // For beams, whose rules edit log-probabilities.
    void write_top(const Kernels& kernels, const VerdictTensors& tensors, int token, float* logits, float largest,
                   const Bounds* bounds, float* best_logprobs) const {
        const float normalizer = largest + std::log(kernels.sum_exp(logits, input.width, largest));
        const Edits& edits = tensors.edits[token];
        std::vector<float> unedited(edits.count);
        for (int index = 0; index < edits.count; ++index) {
            unedited[index] = logits[edits.tokens[index]];
        }
        apply(edits, logits, normalizer);
        if (bounds) {
            apply_bounds(kernels, *bounds, logits, input.width);
        }
        std::vector<Scored> top(tensors.top);
        find_top(kernels, logits, input.width, top.data(), tensors.top);
        if (best_logprobs) {
            best_logprobs[token] = -std::log(kernels.sum_exp(logits, input.width, top[0].value));
        }
        for (int index = 0; index < edits.count; ++index) {
            logits[edits.tokens[index]] = unedited[index];
        }
        for (int place = 0; place < tensors.top; ++place) {
            const size_t at = size_t(token) * tensors.top + place;
            tensors.top_ids[at] = top[place].index;
            tensors.top_scores[at] = top[place].value - normalizer;
            tensors.top_logprobs[at] = logits[top[place].index] - normalizer;
        }
    }
};

// Skips the head when a pass only fills the caches. The head is most of a small speech model's weights.
struct EndIfUnwanted : Operation {
    explicit EndIfUnwanted(Instruction&) {}

    void run(Pass& pass) const override {
        const int32_t* wants = pass.integers("wants", pass.batch()).data;
        pass.ended = std::all_of(wants, wants + pass.batch(), [](int32_t bits) { return bits & kWantsNothing; });
    }
};

}  // namespace

const Operations kVerdictOperations = {{"verdict", make<Verdict>}, {"end_if_unwanted", make<EndIfUnwanted>}};

}  // namespace specdec
