// The end of a drafter: from its logits to `candidates`, `follow` and `chances`. export/drafters/head.py is the model.
#include <algorithm>
#include <numeric>

#include "operation.h"
#include "top.h"

namespace specdec {
namespace {

constexpr int kMostCandidates = 64;

// Widens the shortlist's logits with those of each row's extra tokens, whose rows of the head are `extra_rows`.
struct ScoreExtras : Operation {
    Value input;
    Value states;
    Value extra_rows;
    int extras;
    float bias;
    Value output;

    explicit ScoreExtras(Instruction& in)
        : input(in.input()),
          states(in.input("states")),
          extra_rows(in.input("extra_rows", states.width)),
          extras(in.size("extras")),
          bias(in.real("bias")),
          output(in.output(input.width + extras)) {}

    void run(Pass& pass) const override {
        Matrix listed = pass.read(input, pass.tokens());
        Matrix state = pass.read(states, pass.tokens());
        Matrix extra = pass.read(extra_rows, int64_t(pass.batch()) * extras);
        Matrix to = pass.write(output, pass.tokens());
        pass.for_each(pass.tokens(), input.width + size_t(extras) * states.width, [&](int token, int) {
            float* logits = std::copy_n(listed[token], input.width, to[token]);
            const int first = pass.row_of_token(token) * extras;
            for (int index = 0; index < extras; ++index) {
                logits[index] = pass.kernels.dot(state[token], extra[first + index], states.width) + bias;
            }
        });
    }
};

// The `count` likeliest tokens and their chances. With a `shortlist`, the columns are its tokens and then the extras.
struct Candidates : Operation {
    Value input;
    int count;
    int extras = 0;
    std::vector<int32_t> shortlist;

    explicit Candidates(Instruction& in) : input(in.input()), count(in.integer("count", 1, kMostCandidates)) {
        if (in.has("shortlist")) {
            extras = in.integer("extras", 1, input.width - 1);
            shortlist = in.machine.weights.integers(in.offset("shortlist"), input.width - extras);
        }
    }

    void run(Pass& pass) const override {
        Matrix logits = extras ? pass.read(input, pass.tokens()) : pass.read(input);
        const int32_t* extra_ids = extras ? pass.integers("extra_ids", size_t(pass.batch()) * extras).data : nullptr;
        const size_t total = size_t(logits.count) * count;
        Span<int32_t> candidates = pass.integers("candidates", total);
        Span<int32_t> follow = pass.integers("follow", total);
        Span<float> chances = pass.floats("chances", total);

        auto token_in = [&](size_t column, int token) -> int32_t {
            if (!extras) {
                return int32_t(column);
            }
            const int32_t* own = extra_ids + size_t(pass.row_of_token(token)) * extras;
            return column < shortlist.size() ? shortlist[column] : own[column - shortlist.size()];
        };
        pass.for_each(logits.count, 2 * size_t(input.width), [&](int token, int) {
            Scored top[kMostCandidates];
            find_top(pass.kernels, logits[token], input.width, top, count);
            const float sum = pass.kernels.sum_exp(logits[token], input.width, top[0].value);
            for (int place = 0; place < count; ++place) {
                const size_t at = size_t(token) * count + place;
                candidates[at] = token_in(top[place].index, token);
                follow[at] = 0;
                chances[at] = std::exp(top[place].value - top[0].value) / sum;
            }
        });
    }
};

// Rescores each token's candidates after each of the previous token's, and keeps the best for each. `last` is the
// link's row for each row's last accepted token; `previous` and `following` are its rows for every candidate.
struct Link : Operation {
    static constexpr float kLeastElsewhere = 1e-6f;  // the chance that no candidate is right

    Value context;
    Value last;
    Value previous;
    Value following;
    int count;
    float largest_score;

    explicit Link(Instruction& in)
        : context(in.input()),
          last(in.input("last", context.width)),
          previous(in.input("previous", context.width)),
          following(in.input("following", context.width)),
          count(in.integer("count", 1, kMostCandidates)),
          largest_score(in.real("largest_score")) {}

    void run(Pass& pass) const override {
        const int64_t total = int64_t(pass.tokens()) * count;
        Matrix contexts = pass.read(context, pass.tokens());
        Matrix last_rows = pass.read(last, pass.batch());
        Matrix previous_rows = pass.read(previous, total);
        Matrix following_rows = pass.read(following, total);
        Span<int32_t> follow = pass.integers("follow", total);
        Span<float> chances = pass.floats("chances", total);

        pass.for_each(pass.tokens(), size_t(count) * count * context.width, [&](int token, int thread) {
            const int row = pass.row_of_token(token);
            const bool is_first = token == pass.rows()[row].first_token;
            const int first = token * count;
            float* hidden = pass.machine.scratch[thread].reserve<float>(contexts.stride);
            float unlinked[kMostCandidates];
            std::copy_n(&chances[first], count, unlinked);
            const float elsewhere = std::max(1 - std::accumulate(unlinked, unlinked + count, 0.0f), kLeastElsewhere);

            for (int before = 0; before < count; ++before) {
                const float* earlier = is_first ? last_rows[row] : previous_rows[first - count + before];
                std::transform(contexts[token], contexts[token] + context.width, earlier, hidden,
                               [](float a, float b) { return std::max(a + b, 0.0f); });
                float weights[kMostCandidates];
                for (int next = 0; next < count; ++next) {
                    float score = pass.kernels.dot(hidden, following_rows[first + next], context.width);
                    weights[next] = unlinked[next] * std::exp(std::min(score, largest_score));
                }
                const float* best = std::max_element(weights, weights + count);
                follow[first + before] = int32_t(best - weights);
                chances[first + before] = *best / std::accumulate(weights, weights + count, elsewhere);
            }
        });
    }
};

}  // namespace

const Operations kDraftOperations = {
    {"score_extras", make<ScoreExtras>},
    {"candidates", make<Candidates>},
    {"link", make<Link>},
};

}  // namespace specdec
