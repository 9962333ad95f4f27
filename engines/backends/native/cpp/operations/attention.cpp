// Attention of each kind. A task is one head of one row, so no two threads write to the same head of a cache.
#include <algorithm>
#include <numeric>

#include "operation.h"

namespace specdec {
namespace {

// Keys and values are float32, unless the instruction has a `shrink` for float16.
HeadShape read_shape(Instruction& in) {
    int heads = in.size("heads");
    int size = in.integer("head_size", 1, kLargestSize / 3 / heads);
    if (!in.has("shrink")) {
        return {heads, size, FloatType::kFloat32, 1};
    }
    float shrink = in.real("shrink");
    require(shrink >= 1, "a cache's shrink is below 1");
    return {heads, size, FloatType::kFloat16, shrink};
}

// Only a source's keys and values may be `scaled_bytes`.
HeadShape read_source_shape(Instruction& in) {
    const HeadShape shape = read_shape(in);
    if (!in.flag("scaled_bytes")) {
        return shape;
    }
    require(shape.type == FloatType::kFloat32, "a cache of scaled bytes has a shrink");
    return {shape.heads, shape.size, FloatType::kScaledBytes, 1};
}

// T5's relative position bias: what is added to a score for the distance between its key and its query.
class DistanceBias {
public:
    DistanceBias(Instruction& in, int heads, int longest) : centre_(longest), length_(2 * longest + 2 * kBlock) {
        if (!in.has("distance_bias")) {
            return;
        }
        const int reach = in.integer("reach", 0, kLargestSize / heads / 3);
        const float* table = in.floats("distance_bias", (2 * reach + 1) * heads);
        // Each head gets a line with every distance that can occur, so that a kernel reads it as it reads the keys.
        lines_.resize(heads * length_);
        for (int head = 0; head < heads; ++head) {
            for (size_t index = 0; index < length_; ++index) {
                int distance = std::clamp(int(index) - centre_, -reach, reach);
                lines_[head * length_ + index] = table[(distance + reach) * heads + head];
            }
        }
    }

    // Returns the biases for a query at `position`, indexed by the key's position.
    const float* seen_from(int position, int head) const {
        return lines_.empty() ? nullptr : lines_.data() + head * length_ + centre_ - position;
    }

private:
    int centre_;
    size_t length_;
    std::vector<float> lines_;
};

// The input's rows hold queries, or queries, keys and values, side by side.
struct AttentionOperation : Operation {
    HeadShape shape;
    float scale;
    Value input;
    Value output;

    AttentionOperation(Instruction& in, int parts, HeadShape shape)
        : shape(shape),
          scale(in.real("scale")),
          input(in.input("input", parts * shape.width())),
          output(in.output(shape.width())) {}

    template <class Task>
    void for_each_head(Pass& pass, int rows, const Task& task) const {
        int count = int(require_within("the heads of all rows", int64_t(rows) * shape.heads, 1, INT32_MAX));
        pass.machine.pool.run(count, [&](int index, int thread) {
            task(index / shape.heads, index % shape.heads, pass.machine.scratch[thread]);
        });
    }

    // The caller then fills in which keys the queries see.
    Attention queries_of(Matrix from, Matrix to, int first_token, int count, int head) const {
        Attention attention = {};
        attention.queries = from[first_token] + head * shape.size;
        attention.query_stride = from.stride;
        attention.count = count;
        attention.scale = scale;
        attention.output = to[first_token] + head * shape.size;
        attention.output_stride = to.stride;
        return attention;
    }

    void store_row(const Kernels& kernels, const Attention& attention, Range positions) const {
        for (int position = positions.first; position < positions.end; ++position) {
            const float* key =
                attention.queries + (position - positions.first) * attention.query_stride + shape.width();
            kernels.store(attention.cache, position, key, key + shape.width());
        }
    }
};

// Each token attends to its whole row, and nothing is cached. With `lengths`, a row ends at its entry there plus
// `margin`.
struct AttendAll : AttentionOperation {
    int longest;
    DistanceBias bias;
    std::string lengths;
    int margin = 0;

    explicit AttendAll(Instruction& in)
        : AttentionOperation(in, 3, read_shape(in)),
          longest(in.has("lengths") ? in.machine.capacities.output : in.machine.capacities.source),
          bias(in, shape.heads, longest) {
        if (in.has("lengths")) {
            lengths = in.text("lengths");
            margin = in.integer("margin", 0, kLargestSize);
        }
    }

    void run(Pass& pass) const override {
        Matrix from = pass.read(input, pass.tokens());
        Matrix to = pass.write(output, pass.tokens());
        std::vector<int> visible;
        for (const Row& row : pass.rows()) {
            int64_t length = require_within("a row's width", row.width, 1, longest);
            if (!lengths.empty()) {
                length = int64_t(pass.integers(lengths, pass.batch())[visible.size()]) + margin;
            }
            visible.push_back(int(require_within("a row's length", length, 1, row.width)));
        }
        for_each_head(pass, pass.batch(), [&](int index, int head, Memory& scratch) {
            const Row& row = pass.rows()[index];
            const size_t floats = attention_scratch(row.width, visible[index], shape.size);
            const size_t cache_bytes = ceil_div(visible[index], kBlock) * shape.block_bytes();
            Attention attention = queries_of(from, to, row.first_token, row.width, head);
            attention.scratch = scratch.reserve<float>(floats + cache_bytes / sizeof(float));
            attention.cache = shape.whole_head(reinterpret_cast<uint8_t*>(attention.scratch + floats), visible[index]);
            attention.visible = visible[index];
            attention.bias = bias.seen_from(0, head);
            store_row(pass.kernels, attention, {0, visible[index]});
            pass.kernels.attend(attention);
        });
    }
};

// Like AttendAll, but in integers. That pays in an encoder's long rows, where attention takes up to half the time.
struct AttendLong : AttentionOperation {
    static constexpr int kMostParts = 4;  // of a head's queries; each part rounds the head's keys and values again

    explicit AttendLong(Instruction& in) : AttentionOperation(in, 3, read_shape(in)) {
        require(scale > 0, "a scale is not above 0");
    }

    void run(Pass& pass) const override {
        Matrix from = pass.read(input, pass.tokens());
        Matrix to = pass.write(output, pass.tokens());
        for (const Row& row : pass.rows()) {
            require_within("a row's width", row.width, 1, kMostLongKeys);
        }
        const int threads = pass.machine.pool.threads();
        const int parts = std::min(threads / std::gcd(threads, shape.heads), kMostParts);
        for_each_head(pass, pass.batch() * parts, [&](int index, int head, Memory& scratch) {
            const Row& row = pass.rows()[index / parts];
            LongAttention attention = {};
            attention.queries = from[row.first_token] + head * shape.size;
            attention.key_rows = attention.queries + shape.width();
            attention.value_rows = attention.key_rows + shape.width();
            attention.stride = from.stride;
            attention.keys = row.width;
            attention.size = shape.size;
            attention.scale = scale;
            attention.output = to[row.first_token] + head * shape.size;
            attention.output_stride = to.stride;
            attention.scratch = scratch.reserve<int32_t>(long_attention_scratch(row.width, shape.size));
            const int part = index % parts;
            pass.kernels.attend_long(attention, {row.width * part / parts, row.width * (part + 1) / parts});
        });
    }
};

// Causal self-attention: each token is written to its slot's KV cache, and attends to the tokens up to itself.
struct AttendOutput : AttentionOperation {
    OutputCache& cache;
    Cache::Layer layer;
    DistanceBias bias;

    explicit AttendOutput(Instruction& in)
        : AttentionOperation(in, 3, read_shape(in)),
          cache(in.machine.output_cache(in.text("cache"))),
          layer(cache.layer(in.integer("layer", 0, kLargestSize), shape)),
          bias(in, shape.heads, cache.capacity()) {}

    void run(Pass& pass) const override {
        Matrix from = pass.read(input, pass.tokens());
        Matrix to = pass.write(output, pass.tokens());
        for (const Row& row : pass.rows()) {
            int end = require_within("the end of a row", row.position + row.width, 1, cache.capacity());
            cache.will_write(row.slot, {row.position, end});
        }
        for_each_head(pass, pass.batch(), [&](int index, int head, Memory& scratch) {
            const Row& row = pass.rows()[index];
            Attention attention = queries_of(from, to, row.first_token, row.width, head);
            attention.scratch =
                scratch.reserve<float>(attention_scratch(row.width, row.position + row.width, shape.size));
            attention.cache = cache.head(row.slot, layer, head);
            attention.visible = row.position + 1;
            attention.causal = true;
            attention.bias = bias.seen_from(row.position, head);
            attention.prefetch_next = true;
            store_row(pass.kernels, attention, {row.position, row.position + row.width});
            pass.kernels.attend(attention);
        });
    }
};

// Cross-attention: each token attends to its slot's source.
struct AttendSource : AttentionOperation {
    SourceCache& cache;
    Cache::Layer layer;

    explicit AttendSource(Instruction& in)
        : AttentionOperation(in, 1, read_source_shape(in)),
          cache(in.machine.source_cache(in.text("cache"))),
          layer(cache.layer(in.integer("layer", 0, kLargestSize), shape)) {
        require(scale > 0 || shape.type != FloatType::kScaledBytes, "a scale is not above 0");
    }

    // Neighbouring rows that share a source, as beams do, read it only once.
    struct Readers {
        int slot;
        int length;
        int first_token;
        int tokens;
    };

    std::vector<Readers> readers_in(const Pass& pass) const {
        Span<int32_t> lengths = pass.integers("source_lengths", pass.batch());
        std::vector<Readers> all;
        for (int index = 0; index < pass.batch(); ++index) {
            const Row& row = pass.rows()[index];
            int length = require_within("a source's length", lengths[index], 1, cache.capacity());
            if (!all.empty() && cache.shared_by(all.back().slot, row.slot) && all.back().length == length) {
                all.back().tokens += row.width;
            } else {
                all.push_back({row.slot, length, row.first_token, row.width});
            }
        }
        return all;
    }

    void run(Pass& pass) const override {
        Matrix from = pass.read(input, pass.tokens());
        Matrix to = pass.write(output, pass.tokens());
        const std::vector<Readers> all = readers_in(pass);
        for_each_head(pass, int(all.size()), [&](int index, int head, Memory& scratch) {
            const Readers& readers = all[index];
            Attention attention = queries_of(from, to, readers.first_token, readers.tokens, head);
            attention.cache = cache.head(readers.slot, layer, head, readers.length);
            attention.visible = readers.length;
            attention.prefetch_next = true;
            if (shape.type == FloatType::kScaledBytes) {
                attention.scratch = scratch.reserve<float>(byte_attention_scratch(readers.length, shape.size));
                pass.kernels.attend_scaled(attention);
            } else {
                attention.scratch =
                    scratch.reserve<float>(attention_scratch(readers.tokens, readers.length, shape.size));
                pass.kernels.attend(attention);
            }
        });
    }
};

// Writes each row's `keys` and `values`, which start at a column of their value, into its slot's cache.
struct StoreSource : Operation {
    HeadShape shape;
    Value keys;
    int key_column;
    Value values;
    int value_column;
    SourceCache& cache;
    Cache::Layer layer;

    explicit StoreSource(Instruction& in)
        : shape(read_source_shape(in)),
          keys(in.input("keys")),
          key_column(in.integer("key_column", 0, keys.width - shape.width())),
          values(in.input("values")),
          value_column(in.integer("value_column", 0, values.width - shape.width())),
          cache(in.machine.source_cache(in.text("cache"))),
          layer(cache.layer(in.integer("layer", 0, kLargestSize), shape)) {}

    void run(Pass& pass) const override {
        Matrix key_rows = pass.read(keys, pass.tokens());
        Matrix value_rows = pass.read(values, pass.tokens());
        std::vector<int> first_tokens;  // of each block, which is one task
        for (const Row& row : pass.rows()) {
            require_within("a source's length", row.width, 1, cache.capacity());
            cache.will_write(row.slot);
            for (int position = 0; position < row.width; position += kBlock) {
                first_tokens.push_back(row.first_token + position);
            }
        }
        const auto store = shape.type == FloatType::kScaledBytes ? pass.kernels.store_scaled : pass.kernels.store;
        pass.machine.pool.run(int(first_tokens.size()), [&](int task, int) {
            const Row& row = pass.rows()[pass.row_of_token(first_tokens[task])];
            const int end = std::min(first_tokens[task] + kBlock, row.first_token + row.width);
            for (int head = 0; head < shape.heads; ++head) {
                const HeadCache to = cache.head(row.slot, layer, head, row.width);
                for (int token = first_tokens[task]; token < end; ++token) {
                    store(to, token - row.first_token, key_rows[token] + key_column + head * shape.size,
                          value_rows[token] + value_column + head * shape.size);
                }
            }
        });
    }
};

}  // namespace

const Operations kAttentionOperations = {
    {"attend_all", make<AttendAll>},       {"attend_long", make<AttendLong>},   {"attend_output", make<AttendOutput>},
    {"attend_source", make<AttendSource>}, {"store_source", make<StoreSource>},
};

}  // namespace specdec
