// The head of an int8 model, which scores only the tokens that its codes do not rule out.
//
// A token that is scored gets the bits that the whole product would give it. Which tokens are scored depends only on a
// position's own state and rules, and never on the other positions of the pass.
#include <algorithm>
#include <functional>

#include "codes.h"
#include "matrices.h"
#include "operation.h"
#include "top.h"
#include "wants.h"

namespace specdec {
namespace {

constexpr int kFirstBlocks = 32;  // the first tokens to be scored are as promising as the best of this many blocks
constexpr int kBeamTokens = 16;   // as SCREENED_TOP in signatures.py
constexpr float kBeamSlack = 1;   // how far below the last of those an estimate may be and still be scored
// Where probabilities matter, a token is scored if its estimate is this near the best logit.
constexpr float kSoftmaxReach = 10;

// The tokens of one position that have been scored. `row.bounds` has minus infinity for them.
class ScoredTokens {
public:
    ScoredTokens(const Kernels& kernels, const Int8Rows& weights, const QuantizedGroup* state, const ScanRow& row,
                 Memory& scratch)
        : kernels_(kernels), weights_(weights), state_(state), row_(row), scratch_(scratch) {}

    void add(int token) {
        if (row_.bounds[token] != -INFINITY) {
            row_.bounds[token] = -INFINITY;
            tokens_.push_back(token);
        }
    }

    void add_reaching(float least, Range tokens) {
        const float just_below = std::nextafter(least, -INFINITY);
        std::vector<int> blocks;
        for (int block = tokens.first / kCodeBlock; block * kCodeBlock < tokens.end; ++block) {
            if (row_.block_peaks[block] > just_below) {
                blocks.push_back(block);
                for (int token = 0; token < kCodeBlock; token += kCacheLine / sizeof(float)) {
                    __builtin_prefetch(row_.bounds + block * kCodeBlock + token);  // another core may have written it
                }
            }
        }
        for (int block : blocks) {
            const int end = std::min((block + 1) * kCodeBlock, tokens.end);
            int token = std::max(block * kCodeBlock, tokens.first);
            for (; (token = kernels_.find_above(row_.bounds, {token, end}, just_below)) < end; ++token) {
                add(token);
            }
        }
    }

    void score_new_tokens() {
        const size_t done = logits_.size();
        logits_.resize(tokens_.size());
        weights_.score(kernels_, state_, {tokens_.data() + done, tokens_.size() - done}, logits_.data() + done,
                       scratch_);
    }

    // The logit at `rank`, from 1, among the scored tokens that the rules leave alone. Minus infinity if they are
    // fewer.
    float ranked_logit(int rank, const std::vector<int>& sorted_edits, const Bounds& allowed) const {
        std::vector<float> best(rank, -INFINITY);  // the largest first
        for (size_t index = 0; index < logits_.size(); ++index) {
            const int token = tokens_[index];
            if (logits_[index] > best.back() && allowed.allow(token) &&
                !std::binary_search(sorted_edits.begin(), sorted_edits.end(), token)) {
                best.back() = logits_[index];
                std::rotate(std::lower_bound(best.begin(), best.end() - 1, best.back(), std::greater<>()),
                            best.end() - 1, best.end());
            }
        }
        return best.back();
    }

    std::vector<int> sorted_tokens() const {
        std::vector<int> sorted = tokens_;
        std::sort(sorted.begin(), sorted.end());
        return sorted;
    }

    void write_logits() const {
        for (size_t index = 0; index < tokens_.size(); ++index) {
            row_.bounds[tokens_[index]] = logits_[index];
        }
    }

private:
    const Kernels& kernels_;
    const Int8Rows& weights_;
    const QuantizedGroup* state_;
    const ScanRow& row_;
    Memory& scratch_;
    std::vector<int> tokens_;
    std::vector<float> logits_;
};

// Gives the logits of `input`. Unless a row wants the whole head, a token that is not scored is left out of the row's
// columns. If the verdict needs a softmax it gets an estimate instead, which is below the best scored token that the
// rules allow, and below a beam's best few.
struct CodedHeadOperation : Operation {
    Value input;
    int width;
    Value output;
    bool bounded;  // as for the verdict
    Int8Rows weights;
    Codes codes;

    explicit CodedHeadOperation(Instruction& in)
        : input(in.input()),
          width(in.size("width")),
          output(in.output(width)),
          bounded(in.flag("bounded")),
          weights(in, input.width, width),
          codes(in, input.width, width) {}

    void run(Pass& pass) const override {
        Matrix states = pass.read(input, pass.tokens());
        Matrix logits = pass.write(output, pass.tokens());
        const Span<int32_t> wants = pass.integers("wants", pass.batch());
        const std::vector<Edits> edits = read_edits(pass, width);
        const std::vector<Bounds> bounds = read_bounds(pass, bounded, width);
        const QuantizedGroup* quantized = weights.quantize(pass, states);

        std::vector<uint8_t> entries(pass.tokens() * codes.entry_bytes());
        std::vector<float> peaks(size_t(pass.tokens()) * codes.blocks());
        std::vector<ScanRow> rows(pass.tokens());
        pass.for_each(pass.tokens(), 4 * codes.entry_bytes(), [&](int token, int thread) {
            ScanRow& row = rows[token];
            row.entries = &entries[token * codes.entry_bytes()];
            row.block_peaks = &peaks[size_t(token) * codes.blocks()];
            float* scratch = pass.machine.scratch[thread].reserve<float>(codes.entry_bytes());
            const bool wants_all = wants[pass.row_of_token(token)] & (kWantsLogits | kWantsRanks | kWantsWholeHead);
            row.bounds = !wants_all && codes.prepare(states[token], row, scratch) ? logits[token] : nullptr;
        });

        std::vector<int> screened;
        std::vector<ScanRow> screened_rows;
        Range whole = {pass.tokens(), 0};  // screened rows within it are overwritten afterwards
        for (int token = 0; token < pass.tokens(); ++token) {
            if (rows[token].bounds) {
                screened.push_back(token);
                screened_rows.push_back(rows[token]);
            } else {
                whole = {std::min(whole.first, token / kTileRows * kTileRows), token + 1};
            }
        }
        if (whole.end > 0) {
            weights.multiply(pass, quantized, whole, logits);
        }
        if (screened.empty()) {
            return;
        }
        codes.scan(pass, screened_rows);
        std::vector<std::vector<int>> columns(pass.tokens());
        pass.machine.pool.run(int(screened.size()), [&](int index, int thread) {
            const int token = screened[index];
            const QuantizedGroup* state = quantized + first_group(token, ceil_div(input.width, kGroup));
            ScoredTokens list(pass.kernels, weights, state, rows[token], pass.machine.scratch[thread]);
            const bool is_beam = wants[pass.row_of_token(token)] & kWantsTop;
            screen(pass.kernels, list, rows[token], edits[token], bounds[token], is_beam);
            if (!is_beam && !bounded) {
                columns[token] = list.sorted_tokens();
            }
        });
        pass.keep_only(output, std::move(columns));
    }

    void screen(const Kernels& kernels, ScoredTokens& list, const ScanRow& row, const Edits& edits,
                const Bounds& allowed, bool is_beam) const {
        std::vector<int> edited(edits.tokens, edits.tokens + edits.count);
        std::sort(edited.begin(), edited.end());

        // First the most promising tokens, those whose logit a penalty may raise, and the timestamps, which compete
        // with the text as one sum.
        std::vector<float> peaks(row.block_peaks, row.block_peaks + codes.blocks());
        const auto last_block = peaks.begin() + std::min(kFirstBlocks, codes.blocks()) - 1;
        std::nth_element(peaks.begin(), last_block, peaks.end(), std::greater<>());
        list.add_reaching(*last_block, {0, width});
        for (int index = 0; index < edits.count; ++index) {
            if (edits.factors[index] != kBanned) {
                list.add(edits.tokens[index]);
            }
        }
        list.add_reaching(-INFINITY, allowed.timestamps);
        list.score_new_tokens();

        // Then every token that could still beat the best of those. So an unsure model, or a ban, widens the search.
        list.add_reaching(list.ranked_logit(1, edited, allowed), allowed.text);
        list.score_new_tokens();

        if (is_beam || bounded) {
            codes.estimate(kernels, row);
            float least = list.ranked_logit(1, edited, allowed) - kSoftmaxReach;
            if (is_beam) {
                least = std::min(least, list.ranked_logit(kBeamTokens, edited, allowed) - kBeamSlack);
            }
            list.add_reaching(least, allowed.text);
            list.score_new_tokens();
        }
        list.write_logits();
    }
};

}  // namespace

const Operations kCodedHeadOperations = {{"coded_head", make<CodedHeadOperation>}};

}  // namespace specdec
