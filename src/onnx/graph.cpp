#include "onnx/graph.h"

#include <ATen/ops/scalar_tensor.h>
#include <ATen/ops/tensor.h>
#include <fmt/ranges.h>

#include "wrapq/core/error.h"

namespace wrapq::exporting {
namespace {

void write_attribute(const Attribute& attribute, onnx::AttributeProto& proto) {
  proto.set_name(attribute.name);
  if (const auto* number = std::get_if<int64_t>(&attribute.value)) {
    proto.set_type(onnx::AttributeProto::INT);
    proto.set_i(*number);
  } else if (const auto* real = std::get_if<float>(&attribute.value)) {
    proto.set_type(onnx::AttributeProto::FLOAT);
    proto.set_f(*real);
  } else if (const auto* text = std::get_if<std::string>(&attribute.value)) {
    proto.set_type(onnx::AttributeProto::STRING);
    proto.set_s(*text);
  } else {
    proto.set_type(onnx::AttributeProto::INTS);
    for (const int64_t entry : std::get<Ints>(attribute.value)) proto.add_ints(entry);
  }
}

}  // namespace

void describe_value(const Name& name, DataType type, const std::vector<Dim>& dims,
                    onnx::ValueInfoProto& proto) {
  proto.set_name(name);
  auto& tensor = *proto.mutable_type()->mutable_tensor_type();
  tensor.set_elem_type(type);
  auto& shape = *tensor.mutable_shape();
  for (const auto& dim : dims) {
    if (const auto* size = std::get_if<int64_t>(&dim)) {
      shape.add_dim()->set_dim_value(*size);
    } else {
      shape.add_dim()->set_dim_param(std::get<std::string>(dim));
    }
  }
}

DataType data_type(at::ScalarType type) {
  using Proto = onnx::TensorProto;
  static const std::map<at::ScalarType, DataType> types = {
      {at::kFloat, Proto::FLOAT},    {at::kDouble, Proto::FLOAT}, {at::kHalf, Proto::FLOAT},
      {at::kBFloat16, Proto::FLOAT}, {at::kBool, Proto::BOOL},    {at::kByte, Proto::UINT8},
      {at::kChar, Proto::INT8},      {at::kShort, Proto::INT16},  {at::kUInt16, Proto::UINT16},
      {at::kInt, Proto::INT32},      {at::kLong, Proto::INT64}};
  const auto found = types.find(type);
  if (found == types.end()) {
    fail("export_onnx: the model computes in {}, and only real floats, integers and bool can be exported.",
         c10::toString(type));
  }
  return found->second;
}

onnx::ModelProto own_header() {
  constexpr int kOpset = 21;
  constexpr int kIrVersion = 10;
  onnx::ModelProto model;
  model.set_ir_version(kIrVersion);
  auto& opset = *model.add_opset_import();
  opset.set_domain("");
  opset.set_version(kOpset);
  return model;
}

std::string parent_path(const std::string& name) {
  const auto dot = name.rfind('.');
  return dot == std::string::npos ? "" : name.substr(0, dot);
}

Name Graph::add(const std::string& op, const std::vector<Name>& inputs,
                const std::vector<Attribute>& attributes, int outputs) {
  Node node;
  node.set_op_type(op);
  for (const auto& input : inputs) node.add_input(input);
  for (const auto& attribute : attributes) write_attribute(attribute, *node.add_attribute());
  auto [known, is_new] = known_nodes_.try_emplace(node.SerializeAsString());
  if (is_new) {
    known->second = fresh(scope + "/" + op);
    node.set_name(known->second);
    for (int index = 0; index < outputs; ++index) node.add_output(output(known->second, index));
    *proto.add_node() = std::move(node);
  }
  return known->second;
}

Name Graph::output(const Name& first, int index) {
  return index == 0 ? first : fmt::format("{}:{}", first, index);
}

Name Graph::mark(const Name& x, const Site& site) {
  sites_[site.name] = &site;
  return add(kMarker, {x}, {{"site", site.name}});
}

const Site& Graph::site_of(const Node& marker) const { return *sites_.at(marker.attribute(0).s()); }

Name Graph::constant(const Name& name, Constant constant) {
  const auto [entry, is_new] = constant_names_.try_emplace(name);
  if (is_new) entry->second = fresh(name);
  constants.try_emplace(entry->second, std::move(constant));
  return entry->second;
}

Name Graph::constant(const Name& name, const Tensor& values, DataType type) {
  return constant(name, {type, values.sizes().vec(), [values] { return values; }});
}

Name Graph::ints(const Ints& values) {
  return constant(fmt::format("[{}]", fmt::join(values, ",")), at::tensor(values, at::kLong),
                  onnx::TensorProto::INT64);
}

Name Graph::scalar(const at::Scalar& value, at::ScalarType type) {
  if (at::isFloatingType(type)) {
    const auto number = static_cast<float>(value.toDouble());
    return constant(fmt::format("Float({})", number), at::scalar_tensor(number, at::kFloat), data_type(type));
  }
  const auto number = at::scalar_tensor(value.toLong(), at::kLong).to(type);
  return constant(fmt::format("{}({})", c10::toString(type), value.toLong()), number, data_type(type));
}

void Graph::add_input(const Name& name, at::ScalarType type, const std::vector<Dim>& dims) {
  describe_value(name, data_type(type), dims, *proto.add_input());
}

void Graph::add_output(const Name& name, const Name& value, at::ScalarType type,
                       const std::vector<Dim>& dims) {
  add_identity(value, name);
  describe_value(name, data_type(type), dims, *proto.add_output());
}

void Graph::add_identity(const Name& value, const Name& output) {
  auto& node = *proto.add_node();
  node.set_op_type("Identity");
  node.set_name(fresh(output + "/Identity"));
  node.add_input(value);
  node.add_output(output);
}

Name Graph::widen(const Name& x, DataType type) {
  if (type == onnx::TensorProto::FLOAT) return x;
  Name wide = cast(x, onnx::TensorProto::FLOAT);
  widened_[wide] = {x, type};
  return wide;
}

Name Graph::narrow(const Name& x, DataType type) {
  if (type == onnx::TensorProto::FLOAT) return x;
  return was_widened(x, type) ? widened_.at(x).first : cast(x, type);
}

bool Graph::was_widened(const Name& x, DataType type) const {
  const auto found = widened_.find(x);
  return found != widened_.end() && found->second.second == type;
}

void Graph::within(onnx::GraphProto& subgraph, const std::function<void()>& work) {
  auto outer_nodes = std::exchange(known_nodes_, {});
  proto.mutable_node()->Swap(subgraph.mutable_node());
  work();
  proto.mutable_node()->Swap(subgraph.mutable_node());
  known_nodes_ = std::move(outer_nodes);
}

Nodes Graph::take_nodes() {
  known_nodes_.clear();
  Nodes nodes;
  nodes.Swap(proto.mutable_node());
  return nodes;
}

Name Graph::fresh(const std::string& stem) {
  Name name = stem;
  while (!taken_.insert(name).second) name = fmt::format("{}_{}", stem, ++uses_of_stem_[stem]);
  return name;
}

}  // namespace wrapq::exporting
