// Operations that move rows: from tables, to and from the caller's tensors, and between a pass's rows and its tokens.
#include <algorithm>

#include "operation.h"

namespace specdec {
namespace {

// A table holds floats of its `type`. Without one, it holds int8 with `scales`.
Table& read_table(Instruction& in) {
    TableShape shape = {in.offset("table"), in.size("rows"), in.size("width"), 8, std::nullopt};
    if (!in.has("type")) {
        return in.machine.weights.table(shape, in.floats("scales", shape.rows));
    }
    shape.type = in.float_type("type");
    shape.bits = int(8 * item_bytes(*shape.type));
    return in.machine.weights.table(shape, nullptr);
}

// A table's row for each entry of the tensor `indices`.
struct Lookup : Operation {
    Table& table;
    std::string indices;
    Value output;

    explicit Lookup(Instruction& in)
        : table(read_table(in)), indices(in.text("indices")), output(in.output(table.shape().width)) {}

    void run(Pass& pass) const override {
        Span<int32_t> wanted = pass.integers(indices);
        Matrix rows = pass.write(output, wanted.size);
        for (int row = 0; row < rows.count; ++row) {
            table.read_row(pass.kernels, wanted[row], rows[row]);
        }
    }
};

// A table's row for each token's position. A position past the table's end, possible only in a draft, takes the last.
// Where the tensor `ids` holds `padding` the row is zeros, and with `skips_padding` that token takes up no position.
struct LookupPositions : Operation {
    Table& table;
    Value output;
    std::string ids;
    int padding = 0;
    bool skips_padding = false;

    explicit LookupPositions(Instruction& in) : table(read_table(in)), output(in.output(table.shape().width)) {
        if (in.has("ids")) {
            ids = in.text("ids");
            padding = in.integer("padding", 0, kLargestSize);
            skips_padding = in.integer("skips_padding", 0, 1);
        }
    }

    void run(Pass& pass) const override {
        Matrix rows = pass.write(output, pass.tokens());
        const int32_t* tokens = ids.empty() ? nullptr : pass.integers(ids, pass.tokens()).data;
        for (const Row& row : pass.rows()) {
            int position = row.position;
            for (int token = row.first_token; token < row.first_token + row.width; ++token) {
                if (tokens && tokens[token] == padding) {
                    std::fill_n(rows[token], output.width, 0.0f);
                    position += skips_padding ? 0 : 1;
                } else {
                    table.read_row(pass.kernels, std::min(position++, table.shape().rows - 1), rows[token]);
                }
            }
        }
    }
};

// Copies a value into the caller's `tensor`.
struct Save : Operation {
    Value input;
    std::string tensor;

    explicit Save(Instruction& in) : input(in.input()), tensor(in.text("tensor")) {}

    void run(Pass& pass) const override {
        Matrix rows = pass.read(input);
        Span<float> saved = pass.floats(tensor, size_t(rows.count) * input.width);
        for (int row = 0; row < rows.count; ++row) {
            std::copy_n(rows[row], input.width, &saved[size_t(row) * input.width]);
        }
    }
};

// Copies `count` columns of each row into the caller's `tensor`, whose rows are `tensor_width` wide.
struct SaveColumns : Operation {
    Value input;
    std::string tensor;
    int tensor_width;
    int count;
    int column;
    int tensor_column;

    explicit SaveColumns(Instruction& in)
        : input(in.input()),
          tensor(in.text("tensor")),
          tensor_width(in.size("tensor_width")),
          count(in.integer("count", 1, std::min(input.width, tensor_width))),
          column(in.integer("column", 0, input.width - count)),
          tensor_column(in.integer("tensor_column", 0, tensor_width - count)) {}

    void run(Pass& pass) const override {
        Matrix rows = pass.read(input);
        Span<float> saved = pass.floats(tensor, size_t(rows.count) * tensor_width);
        for (int row = 0; row < rows.count; ++row) {
            std::copy_n(rows[row] + column, count, &saved[size_t(row) * tensor_width + tensor_column]);
        }
    }
};

// A row of the caller's `tensor` for each entry of `indices`.
struct Restore : Operation {
    std::string tensor;
    std::string indices;
    Value output;

    explicit Restore(Instruction& in)
        : tensor(in.text("tensor")), indices(in.text("indices")), output(in.output(in.size("width"))) {}

    void run(Pass& pass) const override {
        Span<float> saved = pass.floats(tensor);
        Span<int32_t> wanted = pass.integers(indices);
        Matrix rows = pass.write(output, wanted.size);
        for (int row = 0; row < rows.count; ++row) {
            size_t index = require_within("a saved row", wanted[row], 0, int64_t(saved.size / output.width) - 1);
            std::copy_n(&saved[index * output.width], output.width, rows[row]);
        }
    }
};

// Copies each row's value to its tokens. If the value has several `parts`, a token's entry in `offsets` picks one.
struct Spread : Operation {
    Value input;
    int parts;
    Value output;

    explicit Spread(Instruction& in)
        : input(in.input()), parts(in.integer("parts", 1, input.width)), output(in.output(input.width / parts)) {}

    void run(Pass& pass) const override {
        Matrix from = pass.read(input, pass.batch());
        Matrix to = pass.write(output, pass.tokens());
        Span<int32_t> offsets = pass.integers("offsets", pass.tokens());
        for (int token = 0; token < pass.tokens(); ++token) {
            int part = parts == 1 ? 0 : require_within("an offset", offsets[token], 0, parts - 1);
            std::copy_n(from[pass.row_of_token(token)] + part * output.width, output.width, to[token]);
        }
    }
};

// Picks tokens from each row. `indices` holds equally many for each row. An index past the end takes the last token.
struct Pick : Operation {
    Value input;
    std::string indices;
    Value output;

    explicit Pick(Instruction& in) : input(in.input()), indices(in.text("indices")), output(in.output(input.width)) {}

    void run(Pass& pass) const override {
        Span<int32_t> wanted = pass.integers(indices);
        require(wanted.size % pass.batch() == 0, "the rows do not pick equally many tokens");
        Matrix from = pass.read(input, pass.tokens());
        Matrix to = pass.write(output, wanted.size);
        for (int picked = 0; picked < to.count; ++picked) {
            const Row& row = pass.rows()[picked / (to.count / pass.batch())];
            int index = std::min(require_within("a picked token", wanted[picked], 0, kLargestSize), row.width - 1);
            std::copy_n(from[row.first_token + index], output.width, to[picked]);
        }
    }
};

// `replacement` where the entry of `ids` is `token`, and `input` elsewhere.
struct Replace : Operation {
    Value input;
    Value replacement;
    std::string ids;
    int token;
    Value output;

    explicit Replace(Instruction& in)
        : input(in.input()),
          replacement(in.input("replacement", input.width)),
          ids(in.text("ids")),
          token(in.integer("token", 0, kLargestSize)),
          output(in.output(input.width)) {}

    void run(Pass& pass) const override {
        Matrix kept = pass.read(input);
        Matrix others = pass.read(replacement, kept.count);
        Span<int32_t> found = pass.integers(ids, kept.count);
        Matrix to = pass.write(output, kept.count);
        for (int row = 0; row < to.count; ++row) {
            std::copy_n(found[row] == token ? others[row] : kept[row], output.width, to[row]);
        }
    }
};

}  // namespace

const Operations kLookupOperations = {
    {"lookup", make<Lookup>},   {"lookup_positions", make<LookupPositions>},
    {"save", make<Save>},       {"save_columns", make<SaveColumns>},
    {"restore", make<Restore>}, {"spread", make<Spread>},
    {"pick", make<Pick>},       {"replace", make<Replace>},
};

}  // namespace specdec
