#include "onnx/inspect/stripping.h"

#include <ATen/TensorOperators.h>
#include <ATen/ops/zeros.h>

#include <algorithm>

#include "onnx/file/parts.h"

namespace wrapq::exporting {
namespace {

using onnx::TensorProto;

/// Where an op on codes has a tensor, its scale and its zero point. -1 stands for none.
struct Operand {
  int values = -1;
  int scale = -1;
  int zero_point = -1;
};

struct IntegerOp {
  std::string plain;
  std::vector<Operand> inputs;
  Operand output;
  int bias = -1;
};

std::optional<IntegerOp> integer_form(const Node& node) {
  const Operand first{0, 1, 2};
  const Operand second{3, 4, 5};
  static const std::map<std::string, IntegerOp> forms = {
      {"MatMulInteger", {"MatMul", {{0, -1, 2}, {1, -1, 3}}}},
      {"ConvInteger", {"Conv", {{0, -1, 2}, {1, -1, 3}}}},
      {"MatMulIntegerToFloat", {"MatMul", {{0, 2, 4}, {1, 3, 5}}}},
      {"DynamicQuantizeMatMul", {"MatMul", {{0}, {1, 2, 3}}}},
      {"QLinearMatMul", {"MatMul", {first, second}, {-1, 6, 7}}},
      {"QLinearConv", {"Conv", {first, second}, {-1, 6, 7}, 8}},
      {"QGemm", {"Gemm", {first, second}, {-1, 7, 8}, 6}},
      {"QLinearAdd", {"Add", {first, second}, {-1, 6, 7}}},
      {"QLinearMul", {"Mul", {first, second}, {-1, 6, 7}}}};
  const std::string& op = node.op_type();
  if (forms.contains(op)) return forms.at(op);
  const std::string_view prefix = "QLinear";
  if (!op.starts_with(prefix) || node.input_size() != 5 || op == "QLinearConcat") return {};
  return IntegerOp{op.substr(prefix.size()), {first}, {-1, 3, 4}};
}

bool is_narrow(DataType type) {
  const auto element = element_type(type);
  return element && *element != at::kBool && c10::elementSize(*element) == 1;
}

class Stripping {
 public:
  explicit Stripping(Graph& graph) : graph_(graph), nodes_(graph.take_nodes()), index_(nodes_) {}

  Roundings run() {
    strip(nodes_);
    for (const auto& entry : codes_) {
      Constant& constant = graph_.constants.at(entry);
      constant.type = TensorProto::FLOAT;
      // Torch computes little in FP8, and only the shape of those codes is needed.
      constant.load = [load = constant.load] {
        const Tensor codes = load();
        return codes.is_floating_point() && codes.element_size() == 1 ? codes.view(at::kChar) : codes;
      };
    }
    return std::move(result_);
  }

 private:
  struct Stored {
    Name root;
    bool transposed = false;
  };

  void strip(const Nodes& nodes) {
    for (const Node& node : nodes) {
      const std::string& op = node.op_type();
      const Name& x = input_of(node, 0);
      if (op == "DynamicQuantizeLinear") {
        ++result_.quantize_nodes;
        pass(node, rounding_for({.value = plain(x), .dynamic = true}, x));
      } else if (op == "QuantizeLinear") {
        ++result_.quantize_nodes;
        pass(node, rounding_for(described(node, plain(x), {0, 1, 2}), x));
      } else if (op == "DequantizeLinear") {
        ++result_.dequantize_nodes;
        Rounding* rounding = tables_.contains(x) ? nullptr : decode(node, {0, 1, 2});
        if (rounding != nullptr)
          rounding->most_readers = std::max(rounding->most_readers, index_.readers(node.output(0)).size());
        pass(node, rounding);
      } else if (const std::optional<Node> whole = as_dequantizer(node)) {
        pass(*whole, decode(*whole, {0, 1, 2}));
      } else if (is_op(&node, {"Sum"}) && node.input_size() == 1) {
        pass(node, grids_[x]);
        for (const Node* reader : index_.readers(node.output(0))) result_.fenced.insert(reader->name());
      } else {
        keep(node);
      }
    }
  }

  /// The DQ that a Cast, a Sub and this Mul of stored codes amount to.
  std::optional<Node> as_dequantizer(const Node& node) const {
    if (!is_op(&node, {"Mul"}) || constant_at(node, 1) == nullptr) return {};
    Node whole = node;
    if (const Node* shift = index_.producer(node.input(0), "Sub")) {
      whole.set_input(0, input_of(*shift, 0));
      whole.add_input(input_of(*shift, 1));
    }
    const Constant* codes = constant_at(whole, 0);
    return codes != nullptr && codes->dims.size() >= 2 && is_narrow(codes->type) ? std::optional(whole)
                                                                                 : std::nullopt;
  }

  const Name& plain(const Name& value) const { return renamed(sources_, value); }

  /// Lets the node's first output be another name for its first input.
  void pass(const Node& node, Rounding* rounding) {
    sources_[node.output(0)] = plain(input_of(node, 0));
    grids_[node.output(0)] = rounding;
  }

  /// Whether the node gives a list of scales axes to broadcast along.
  bool spreads(const Node* node) const {
    const auto list = is_op(node, {"Reshape"}) ? stored(input_of(*node, 0)) : std::nullopt;
    return list && graph_.constants.at(list->root).dims.size() == 1;
  }

  /// The constant that `value` is a form or a copy of.
  std::optional<Stored> stored(Name value) const {
    bool transposed = false;
    while (const Node* node = index_.producer(value)) {
      const bool copies = is_op(node, {"Slice"}) && node->input_size() == 3;
      if (!copies && !is_op(node, {"Transpose", "Cast", "Squeeze", "Unsqueeze"}) && !spreads(node)) return {};
      transposed = transposed != (node->op_type() == "Transpose");
      value = input_of(*node, 0);
    }
    return graph_.constants.contains(value) ? std::optional(Stored{value, transposed}) : std::nullopt;
  }

  const Constant* constant_at(const Node& node, int input) const {
    const auto found = input < 0 ? std::nullopt : stored(input_of(node, input));
    return found ? &graph_.constants.at(found->root) : nullptr;
  }

  /// Whether the scales are one number times stored E4M3 numbers.
  bool is_made_from_fp8(const Name& scale) const {
    const Node* node = index_.producer(scale);
    while (is_op(node, {"Transpose", "Slice", "Cast"})) node = index_.producer(input_of(*node, 0));
    const Constant* numbers = is_op(node, {"Mul"}) ? constant_at(*node, 1) : nullptr;
    return numbers != nullptr && numbers->type == TensorProto::FLOAT8E4M3FN;
  }

  Rounding described(const Node& node, const Name& value, const Operand& operand) const {
    Rounding rounding{.value = value, .group_size = int_attribute(node, "block_size", 0)};
    int64_t scales = 1;
    rounding.type = static_cast<DataType>(int_attribute(node, "output_dtype", 0));
    if (node.op_type() != "QuantizeLinear" || rounding.type == 0) rounding.type = TensorProto::UINT8;
    if (const Constant* zero_point = constant_at(node, operand.zero_point)) {
      rounding.type = zero_point->type;
      rounding.zero_point = zero_point->load().to(at::kFloat).to(at::kInt).flatten();
      scales = rounding.zero_point.numel();
    }
    if (const Constant* scale = constant_at(node, operand.scale)) {
      rounding.scale = scale->load().to(at::kFloat).flatten();
      rounding.float16_scale =
          scale->type == TensorProto::FLOAT16 && !index_.producer(node.input(operand.scale));
      scales = rounding.scale.numel();
    }
    rounding.fp8_scale = rounding.group_size > 0 && is_made_from_fp8(input_of(node, operand.scale));
    if (scales > 1) rounding.granularity = Granularity::channel;
    if (rounding.group_size > 0) rounding.granularity = Granularity::group;
    return rounding;
  }

  /// A second pair on the same grid, as some tools put after each Reshape, rounds nothing.
  Rounding* rounding_for(Rounding wanted, const Name& input) {
    if (Rounding* earlier = grids_[input]; earlier != nullptr && earlier->has_same_grid(wanted))
      return earlier;
    for (auto [entry, end] = by_value_.equal_range(wanted.value); entry != end; ++entry) {
      if (entry->second->has_same_grid(wanted)) return entry->second;
    }
    Rounding* added = &result_.tensors.emplace_back(std::move(wanted));
    by_value_.emplace(added->value, added);
    return added;
  }

  /// The rounding of codes that the node reads. If they are stored, they take their constant's name.
  Rounding* decode(const Node& node, const Operand& operand) {
    const Name& codes = input_of(node, operand.values);
    const auto found = stored(codes);
    if (!found) {
      if (grids_[codes] != nullptr || operand.scale < 0) return grids_[codes];
      return rounding_for(described(node, plain(codes), operand), codes);
    }
    Rounding rounding = described(node, found->root, operand);
    rounding.type = graph_.constants.at(found->root).type;
    codes_.insert(found->root);
    sources_[codes] = found->transposed ? graph_.add("Transpose", {found->root}) : found->root;
    // A tied table is met once through its rows and once as a whole.
    const auto known = by_value_.find(found->root);
    return known != by_value_.end() ? known->second : rounding_for(std::move(rounding), codes);
  }

  void set_input(Node& node, const Name& value, const Rounding* rounding) {
    if (rounding != nullptr) result_.reads[{node.name(), node.input_size()}] = rounding;
    node.add_input(value);
  }

  void set_op(Node& node, const std::string& op) {
    result_.file_ops[node.name()] = node.op_type();
    node.set_op_type(op);
    node.clear_domain();
  }

  void unpack_integer_op(const Node& node, const IntegerOp& form, Node& kept) {
    set_op(kept, form.plain);
    std::vector<Operand> operands = form.inputs;
    if (form.bias >= 0 && !input_of(node, form.bias).empty()) operands.push_back({form.bias});
    for (const Operand& operand : operands) {
      const Name& codes = input_of(node, operand.values);
      const bool rounds_itself = node.op_type() == "DynamicQuantizeMatMul" && operand.values == 0;
      const Rounding* rounding = rounds_itself ? rounding_for({.value = plain(codes), .dynamic = true}, codes)
                                               : decode(node, operand);
      set_input(kept, plain(codes), rounding);
    }
    if (constant_at(node, form.output.scale) != nullptr)
      grids_[node.output(0)] = rounding_for(described(node, node.output(0), form.output), "");
  }

  /// ONNX Runtime's products with packed weights.
  void unpack_block_product(const Node& node, Node& kept) {
    set_op(kept, "MatMul");
    const Name& packed = input_of(node, 1);
    const Ints shape{std::max<int64_t>(int_attribute(node, "K", 0), 0),
                     std::max<int64_t>(int_attribute(node, "N", 0), 0)};
    const Name weight =
        graph_.constant(packed + ".values", at::zeros({1, 1}).expand(shape), TensorProto::FLOAT);
    Rounding rounding = described(node, weight, {1, 2});
    rounding.type = int_attribute(node, "bits", 4) == 8 ? TensorProto::INT8 : TensorProto::INT4;
    rounding.is_nf4 = node.op_type() == "MatMulBnb4";
    rounding.float16_scale = false;
    set_input(kept, plain(input_of(node, 0)), grids_[input_of(node, 0)]);
    set_input(kept, weight, rounding_for(std::move(rounding), ""));
  }

  /// The node that scales rows of codes: a DQ, or the Mul that ends a Cast and a Sub.
  const Node* scaling_of_rows(const Node& gather) const {
    const Node* next = index_.sole_reader(gather.output(0));
    if (next != nullptr && next->op_type() == "DequantizeLinear") return next;
    if (!is_op(next, {"Cast"}) || !is_float(int_attribute(*next, "to", 0))) return nullptr;
    next = index_.sole_reader(next->output(0));
    if (is_op(next, {"Sub"})) next = index_.sole_reader(next->output(0));
    return is_op(next, {"Mul"}) ? next : nullptr;
  }

  bool unpack_table(const Node& node, Node& kept) {
    const Constant* codes = is_op(&node, {"Gather"}) ? constant_at(node, 0) : nullptr;
    const Node* scaling =
        codes && codes->dims.size() == 2 && is_narrow(codes->type) ? scaling_of_rows(node) : nullptr;
    if (scaling == nullptr) return false;
    Node whole = *scaling;
    whole.set_input(0, node.input(0));
    while (const Node* picks = index_.producer(input_of(whole, 1))) {
      if (picks->input().empty()) break;
      whole.set_input(1, picks->input(0));
    }
    Rounding* rounding = decode(whole, {0, 1, 2});
    if (const Constant* scale = constant_at(whole, 1);
        scale && scale->dims.size() == 2 && scale->dims[1] > 1) {
      rounding->granularity = Granularity::group;
      rounding->group_size = (codes->dims[1] + scale->dims[1] - 1) / scale->dims[1];
    }
    tables_.insert(node.output(0));
    set_input(kept, plain(node.input(0)), rounding);
    set_input(kept, plain(input_of(node, 1)), nullptr);
    return true;
  }

  void keep(const Node& node) {
    Node kept = node;
    kept.clear_input();
    if (const auto form = integer_form(node)) {
      unpack_integer_op(node, *form, kept);
    } else if (node.op_type() == "MatMulNBits" || node.op_type() == "MatMulBnb4") {
      unpack_block_product(node, kept);
    } else if (!unpack_table(node, kept)) {
      for (const Name& input : node.input()) set_input(kept, plain(input), grids_[input]);
      if (is_op(&node, {"Sum"}) && node.input_size() == 2) set_op(kept, "Add");
      for (const Name& output : node.output()) {
        if (moves_values(node)) grids_[output] = grids_[input_of(node, 0)];
      }
    }
    const auto bodies = subgraphs_of(node);
    for (size_t i = 0; i < bodies.size(); ++i) {
      graph_.within(*subgraphs_of(kept)[i], [&] {
        graph_.take_nodes();
        strip(bodies[i]->node());
      });
    }
    *graph_.proto.add_node() = std::move(kept);
  }

  Graph& graph_;
  /// The file's graph.
  const Nodes nodes_;
  const Index index_;
  Roundings result_;
  Renames sources_;
  /// By the file's values: codes, and what is made of them.
  std::unordered_map<Name, Rounding*> grids_;
  std::unordered_multimap<Name, Rounding*> by_value_;
  std::unordered_set<Name> codes_;
  /// Rows of codes.
  std::unordered_set<Name> tables_;
};

}  // namespace

bool Rounding::is_symmetric() const {
  if (dynamic) return false;
  const int middle = type == TensorProto::UINT8    ? 128
                     : type == TensorProto::UINT16 ? 32768
                     : type == TensorProto::UINT4  ? 8
                                                   : 0;
  return zero_point.defined() ? zero_point.eq(middle).all().item<bool>() : middle == 0;
}

bool Rounding::has_same_grid(const Rounding& other) const {
  const auto same = [](const Tensor& a, const Tensor& b) {
    return a.defined() == b.defined() && (!a.defined() || a.equal(b));
  };
  return type == other.type && dynamic == other.dynamic && same(scale, other.scale) &&
         same(zero_point, other.zero_point);
}

const Rounding* Roundings::at(const Node& node, int input) const {
  const auto found = reads.find({node.name(), input});
  return found == reads.end() ? nullptr : found->second;
}

Roundings strip_quantization(Graph& graph) { return Stripping(graph).run(); }

}  // namespace wrapq::exporting
