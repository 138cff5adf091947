#include <limits>
#include <numeric>

#include "onnx/trace/call.h"

namespace wrapq::exporting {
namespace {

Name reshape_to(const Call& call, const Ints& shape) {
  return call.add("Reshape", {call.input(), call.graph.ints(shape)});
}

/// The arguments are plain numbers, so only the first axis can be left free.
Name reshape(const Call& call) {
  if (call.has("dtype")) call.refuse("a type");
  if (!call.values.is_traced(call.self())) return kConstantResult;
  auto shape = call.result().sizes().vec();
  if (call.shapes == Shapes::dynamic && !shape.empty()) shape[0] = -1;
  return reshape_to(call, shape);
}

/// Puts `sizes` in place of the axes from `first` to `last`. The others keep whatever size they have.
Name replace_axes(const Call& call, int64_t first, int64_t last, const Ints& sizes) {
  if (call.shapes == Shapes::fixed) return reshape_to(call, call.result().sizes().vec());
  // To Reshape, 0 is the input's size at the same index.
  Ints shape(first, 0);
  shape.insert(shape.end(), sizes.begin(), sizes.end());
  if (last + 1 >= call.self().dim()) return reshape_to(call, shape);
  const auto rest = call.add("Shape", {call.input()}, {{"start", last + 1}});
  return call.add("Reshape",
                  {call.input(), call.add("Concat", {call.graph.ints(shape), rest}, {{"axis", 0}})});
}

Name flatten(const Call& call) {
  const int64_t rank = call.self().dim();
  return replace_axes(call, c10::maybe_wrap_dim(call["start_dim"].toInt(), rank),
                      c10::maybe_wrap_dim(call["end_dim"].toInt(), rank), {-1});
}

Name unflatten(const Call& call) {
  const int64_t axis = call.axis(call.self().dim());
  return replace_axes(call, axis, axis, call["sizes"].toIntVector());
}

Name swap_axes(const Call& call, int64_t first, int64_t second) {
  const int64_t rank = call.self().dim();
  if (rank < 2) return call.input();
  Ints order(rank);
  std::iota(order.begin(), order.end(), 0);
  std::swap(order[c10::maybe_wrap_dim(first, rank)], order[c10::maybe_wrap_dim(second, rank)]);
  return call.add("Transpose", {call.input()}, {{"perm", order}});
}

Name permute(const Call& call) {
  auto order = call["dims"].toIntVector();
  for (auto& axis : order) axis = c10::maybe_wrap_dim(axis, call.self().dim());
  return call.add("Transpose", {call.input()}, {{"perm", order}});
}

/// The axes that the argument "dim" names, or all if it names none.
Ints named_axes(const Call& call) {
  if (call["dim"].isInt()) return {call["dim"].toInt()};
  if (call.has("dim") && !call["dim"].toIntVector().empty()) return call["dim"].toIntVector();
  Ints all(call.self().dim());
  std::iota(all.begin(), all.end(), 0);
  return all;
}

Name squeeze(const Call& call) {
  if (call.result().dim() == call.self().dim()) return call.input();
  auto axes = named_axes(call);
  std::erase_if(axes, [&](int64_t axis) { return call.self().size(axis) != 1; });
  return call.add("Squeeze", {call.input(), call.graph.ints(axes)});
}

Name insert_axis(const Call& call, const Name& x) {
  return call.add("Unsqueeze", {x, call.graph.ints({call.axis(call.result().dim())})});
}

Name expand(const Call& call) {
  if (!call.values.is_traced(call.self())) return kConstantResult;
  auto shape = call.result().sizes().vec();
  const int64_t new_axes = call.result().dim() - call.self().dim();
  for (int64_t axis = 0; axis < call.self().dim(); ++axis) {
    if (call.self().size(axis) == shape[new_axes + axis]) shape[new_axes + axis] = 1;
  }
  return call.add("Expand", {call.input(), call.graph.ints(shape)});
}

Name slice_of(const Call& call, int64_t start, int64_t end, int64_t step = 1) {
  auto& graph = call.graph;
  return call.add("Slice", {call.input(), graph.ints({start}), graph.ints({end}),
                            graph.ints({call.axis(call.self().dim())}), graph.ints({step})});
}

Name slice(const Call& call) {
  return slice_of(call, call["start"].toOptional<int64_t>().value_or(0),
                  call["end"].toOptional<int64_t>().value_or(std::numeric_limits<int64_t>::max()),
                  call["step"].toInt());
}

Name narrow(const Call& call) {
  if (!call["start"].isInt()) call.refuse("a tensor as its start");
  const int64_t start = call["start"].toInt();
  const int64_t first = start < 0 ? start + call.self().size(call["dim"].toInt()) : start;
  return slice_of(call, first, first + call["length"].toInt());
}

/// One of the pieces that an op cut its input into.
Name piece(const Call& call) {
  const int64_t axis = call.axis(call.self().dim());
  int64_t start = 0;
  for (size_t index = 0; index < call.result_index; ++index) start += call.results[index].size(axis);
  return slice_of(call, start, start + call.result().size(axis));
}

Name gather_at(const Call& call, const Name& indices) {
  return call.add("Gather", {call.input(), indices}, {{"axis", call.axis(call.self().dim())}});
}

Name unbind(const Call& call) {
  return gather_at(call, call.graph.scalar(static_cast<int64_t>(call.result_index), at::kLong));
}

Name join(const Call& call, bool on_new_axis) {
  std::vector<Name> parts;
  for (const auto& part : call["tensors"].toTensorVector()) {
    // `cat` lets an empty 1-D tensor stand for nothing, whatever the others' rank.
    if (!on_new_axis && part.dim() != call.result().dim()) continue;
    parts.push_back(on_new_axis ? insert_axis(call, call.operand(part)) : call.operand(part));
  }
  return call.add("Concat", parts, {{"axis", call.axis(call.result().dim())}});
}

Translator reduction(const char* op) {
  return [op](const Call& call) {
    const int64_t keep = call.has("keepdim") && call["keepdim"].toBool() ? 1 : 0;
    return call.add(op, {call.input(), call.graph.ints(named_axes(call))}, {{"keepdims", keep}});
  };
}

Translator along_axis(const char* op) {
  return [op](const Call& call) {
    return call.add(op, {call.input()}, {{"axis", call.axis(call.self().dim())}});
  };
}

}  // namespace

Translators shape_translators() {
  return {
      {"reshape", reshape},
      {"reshape_as", reshape},
      {"view", reshape},
      {"view_as", reshape},
      {"flatten", flatten},
      {"unflatten", unflatten},
      {"t", [](const Call& call) { return swap_axes(call, 0, 1); }},
      {"mT", [](const Call& call) { return swap_axes(call, -2, -1); }},
      {"transpose", [](const Call& call) { return swap_axes(call, call[1].toInt(), call[2].toInt()); }},
      {"permute", permute},
      {"squeeze", squeeze},
      {"unsqueeze", [](const Call& call) { return insert_axis(call, call.input()); }},
      {"expand", expand},
      {"expand_as", expand},

      {"slice", slice},
      {"narrow", narrow},
      {"chunk", piece},
      {"split", piece},
      {"split_with_sizes", piece},
      {"select", [](const Call& call) { return gather_at(call, call.value(call["index"], at::kLong)); }},
      {"index_select",
       [](const Call& call) { return gather_at(call, call.value(call["index"], at::kLong)); }},
      {"unbind", unbind},
      {"cat", [](const Call& call) { return join(call, false); }},
      {"concat", [](const Call& call) { return join(call, false); }},
      {"stack", [](const Call& call) { return join(call, true); }},

      {"sum", reduction("ReduceSum")},
      {"mean", reduction("ReduceMean")},
      {"amax", reduction("ReduceMax")},
      {"amin", reduction("ReduceMin")},
      {"cumsum",
       [](const Call& call) { return call.add("CumSum", {call.input(), call.value(call[1], at::kLong)}); }},
      {"softmax", along_axis("Softmax")},
      {"log_softmax", along_axis("LogSoftmax")},
  };
}

}  // namespace wrapq::exporting
