// Greedy acceptance, so that a drafter can run right after the verifier. runtime/loop/step.py has the whole rule.
#pragma once

#include <algorithm>
#include <vector>

#include "fault.h"
#include "pass.h"

namespace specdec {

// Accepts each row's draft up to its first token that is not the verifier's best, and fills in the drafter's inputs for
// what follows. Returns false if every row has then ended. The verifier must have run on its tensors.
inline bool accept_drafts(const Tensors& verifier, const Tensors& drafter, int batch,
                          const std::vector<int>& end_tokens) {
    const Span<int32_t> ids = verifier.integer_tensor("ids");
    const Span<int32_t> best = verifier.integer_tensor("best", ids.size);
    const Span<int32_t> widths = verifier.integer_tensor("widths", batch);
    const Span<int32_t> positions = verifier.integer_tensor("positions", batch);
    auto give = [&](const char* name, int row, int32_t value) {
        if (drafter.integers.count(name)) {  // not every design reads all of them
            drafter.integer_tensor(name, batch)[row] = value;
        }
    };
    auto ends = [&](int token) { return std::count(end_tokens.begin(), end_tokens.end(), token) > 0; };

    bool goes_on = false;
    for (int row = 0, first = 0; row < batch; ++row) {
        const int end = first + require_within("a row's width", widths[row], 1, ids.size - first);
        int last = first;
        while (last + 1 < end && ids[last + 1] == best[last]) {
            ++last;
        }
        goes_on = goes_on || std::none_of(&best[first], &best[last] + 1, ends);
        give("state_rows", row, last);
        give("last_ids", row, best[last]);
        give("positions", row, require_within("a row's position", positions[row], 0, kLargestSize) + last - first + 1);
        first = end;
    }
    return goes_on;
}

}  // namespace specdec
